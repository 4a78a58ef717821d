// y = x + down(silu(up(norm(x)))), from the bundle that feed_forward.py exports.

#include <stdio.h>
#include <stdlib.h>

#include "ffn.h"

enum { WIDTH = FFN_UP_K, HIDDEN = FFN_UP_N, MAX_BATCH = FFN_UP_M };

typedef struct {
  ffn_input gain, shift, up, up_bias, down, down_bias;
  ffn_output normalised, hidden, workspace;
  ffn_threads threads;
} block;

static ffn_output allocate(size_t bytes) { return (ffn_output){malloc(bytes), bytes}; }

static ffn_input read_file(const char* path) {
  FILE* file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) perror(path), exit(1);
  const ffn_output content = allocate(ftell(file));
  rewind(file);
  if (!content.data || fread(content.data, 1, content.bytes, file) != content.bytes) perror(path), exit(1);
  fclose(file);
  return (ffn_input){content.data, content.bytes};
}

static block load_block(int threads) {
  return (block){
      .gain = read_file("gain.bin"), .shift = read_file("shift.bin"),
      .up = read_file("ffn_up_b.bin"), .up_bias = read_file("up_bias.bin"),
      .down = read_file("ffn_down_b.bin"), .down_bias = read_file("down_bias.bin"),
      .normalised = allocate(MAX_BATCH * WIDTH * sizeof(float)),
      .hidden = allocate(MAX_BATCH * HIDDEN * sizeof(float)),
      .workspace = allocate(FFN_WORKSPACE_BYTES(threads)),
      .threads = {.count = threads},
  };
}

static ffn_status forward(const block* self, int batch, ffn_input x, ffn_output y) {
  // The products check their arrays' sizes, but a written kernel cannot.
  const size_t bytes = (size_t)batch * WIDTH * sizeof(float);
  if (batch > MAX_BATCH || x.bytes < bytes) return (ffn_status){FFN_WRONG_SHAPE, "batch", "is out of range", 0};

  const ffn_norm_arguments norm = {
      .blocks = {batch}, .x = x, .weight = self->gain, .bias = self->shift, .y = self->normalised,
      .workspace = self->workspace,
  };
  const ffn_up_arguments up = {
      .m = batch, .n = HIDDEN, .k = WIDTH, .a = {self->normalised.data, self->normalised.bytes}, .b = self->up,
      .bias = self->up_bias, .d = self->hidden, .workspace = self->workspace,
  };
  const ffn_down_arguments down = {
      .m = batch, .n = WIDTH, .k = HIDDEN, .a = {self->hidden.data, self->hidden.bytes}, .b = self->down,
      .bias = self->down_bias, .skip = x, .d = y, .workspace = self->workspace,
  };
  ffn_status status = ffn_norm_run(&norm, &self->threads);
  if (!status.code) status = ffn_up_run(&up, &self->threads);
  if (!status.code) status = ffn_down_run(&down, &self->threads);
  return status;
}
