// y = x + down(silu(up(norm(x)))), from the bundle that feed_forward.py exports.

import { create, manifest } from "./ffn.js";

const { m: MAX_BATCH, n: HIDDEN, k: WIDTH } = manifest.entries.find(({ name }) => name === "up").shape;
export { WIDTH };

export async function readFile(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`${name} cannot be loaded: status ${response.status}`);
  return response.arrayBuffer();
}

/** Gives a function from rows of x to rows of y, both as a Float32Array. */
export async function loadBlock(device) {
  const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const allocate = (size) => device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST });
  async function upload(name) {
    const content = await readFile(`${name}.bin`);
    const buffer = allocate(content.byteLength);
    device.queue.writeBuffer(buffer, 0, content);
    return buffer;
  }
  const files = ["gain", "shift", "ffn_up_b", "up_bias", "ffn_down_b", "down_bias"];
  const [ffn, gain, shift, up, upBias, down, downBias] = await Promise.all([create(device), ...files.map(upload)]);
  const [x, normalised, hidden, y] = [WIDTH, WIDTH, HIDDEN, WIDTH].map((columns) => allocate(MAX_BATCH * columns * 4));

  return async function forward(rows) {
    const m = rows.length / WIDTH;
    await ffn.compile(m);  // Only the pipelines that this batch needs, and only once.
    const calls = [
      ffn.norm.bind({ blocks: m, x, weight: gain, bias: shift, y: normalised }),
      ffn.up.bind({ m, n: HIDDEN, k: WIDTH, a: normalised, b: up, bias: upBias, d: hidden }),
      ffn.down.bind({ m, n: WIDTH, k: HIDDEN, a: hidden, b: down, bias: downBias, skip: x, d: y }),
    ];
    const copy = device.createBuffer({ size: rows.byteLength, usage: MAP_READ | COPY_DST });
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (const call of calls) call.encode(pass);
    pass.end();
    encoder.copyBufferToBuffer(y, 0, copy, 0, copy.size);
    device.queue.writeBuffer(x, 0, rows);
    device.queue.submit([encoder.finish()]);

    await copy.mapAsync(GPUMapMode.READ);
    const result = new Float32Array(copy.getMappedRange().slice(0));
    for (const each of [...calls, copy]) each.destroy();
    return result;
  };
}
