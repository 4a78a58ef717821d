// Runs the block at each batch size on the command line, and compares its result with NumPy's.

#include "block.h"

int main(int count, char** words) {
  const block ffn = load_block(4);
  const ffn_input x = read_file("x.bin"), expected = read_file("y.bin");
  const ffn_output y = allocate(expected.bytes);
  for (int word = 1; word < count; ++word) {
    const int batch = atoi(words[word]);
    memset(y.data, 0, y.bytes);
    const ffn_status status = forward(&ffn, batch, x, y);
    if (status.code) return fprintf(stderr, "%s %s\n", status.subject, status.message), 1;

    double squares = 0;
    for (int at = 0; at < batch * WIDTH; ++at) squares += pow(((float*)y.data)[at] - ((float*)expected.data)[at], 2);
    printf("batch %d: RMS error %.1e\n", batch, sqrt(squares / (batch * WIDTH)));
  }
  return 0;
}
