@banner@

/** Thrown before anything is queued. `code` says what is wrong, and `subject` with which argument. */
export class Refusal extends Error {
  constructor(code, subject, message) {
    super(`${subject} ${message}`);
    Object.assign(this, { name: "Refusal", code, subject });
  }
}

/** Compiles, for a GPUDevice, the pipelines that every m needs. The others wait for their first use. */
export async function create(device) {
  if (!device?.createShaderModule) throw new Refusal("BAD_ARGUMENT", "device", "is not a GPUDevice");
  const threads = Math.max(...manifest.kernels.map((kernel) => kernel.threads));
  const limits = { maxComputeInvocationsPerWorkgroup: threads, maxComputeWorkgroupSizeX: threads, ...manifest.needs.limits };
  for (const [limit, needed] of Object.entries(limits)) {
    if (device.limits[limit] < needed) {
      throw new Refusal("UNSUPPORTED_DEVICE", "device", `has a ${limit} of ${device.limits[limit]}, but needs ${needed}`);
    }
  }
  const pipelines = manifest.kernels.map((kernel, number) => new Pipeline(device, kernel, sources[number]));
  const isAlwaysUsed = (_, number) => manifest.programs.every((launches) => launches.some(({ kernel }) => kernel === number));
  await Promise.all(pipelines.filter(isAlwaysUsed).map((pipeline) => pipeline.compile()));
  return new Kernel(device, pipelines);
}

class Kernel {
  #device;
  #pipelines;
  #workspace;

  constructor(device, pipelines) {
    this.#device = device;
    this.#pipelines = pipelines;
    // A device's work runs in order, so all calls can share it.
    this.#workspace = device.createBuffer({ size: roundUp(manifest.workspace.bytes || 1, 16), usage: GPUBufferUsage.STORAGE });
  }

  /** Checks `{ m, n, k, ...arrays, scalars }`, and submits the product to the device's queue. */
  run(given) {
    const call = this.bind(given);
    const encoder = this.#device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    call.encode(pass);
    pass.end();
    this.#device.queue.submit([encoder.finish()]);
    call.destroy();
  }

  /** Checks the same arguments, and prepares a call. Its `encode(pass)` may be used any number of times. */
  bind(given) {
    for (const axis of ["m", "n", "k"]) checkSize(axis, given?.[axis]);
    const arrays = { ...checkedArrays(given), workspace: { buffer: this.#workspace, offset: 0 } };
    const scalars = checkedScalars(given.scalars ?? {});
    const dispatches = launchesAt(given.m).map((launch) => this.#prepare(launch, given.m, arrays, scalars));
    return {
      encode(pass) {
        for (const { pipeline, bindings, blocks, layers } of dispatches) {
          pass.setPipeline(pipeline);
          pass.setBindGroup(0, bindings);
          pass.dispatchWorkgroups(blocks, 1, layers);
        }
      },
      destroy: () => dispatches.forEach(({ buffers }) => buffers.forEach((buffer) => buffer.destroy())),
    };
  }

  /** Compiles in the background what this m needs, or else every m. Without it, a first call waits for that. */
  async compile(m) {
    if (m !== undefined) checkSize("m", m);
    const launches = m === undefined ? manifest.programs.flat() : launchesAt(m);
    await Promise.all(launches.map(({ kernel }) => this.#pipelines[kernel].compile()));
  }

  destroy() {
    this.#workspace.destroy();
  }

  // Binding 0 has a word for each parameter: a value, or the index of an array's first element. The arrays follow.
  #prepare(launch, m, arrays, scalars) {
    const device = this.#device;
    const { parameters } = manifest.kernels[launch.kernel];
    const size = roundUp(4 * parameters.length, 16);
    const uniforms = device.createBuffer({ size, usage: GPUBufferUsage.UNIFORM, mappedAtCreation: true });
    const words = new DataView(uniforms.getMappedRange());
    const [resources, buffers] = [[{ buffer: uniforms }], [uniforms]];
    parameters.forEach(({ name, kind, dtype }, place) => {
      const argument = launch.arguments[name];
      if (kind === "value") {
        const value = argument.scalar ? scalars[argument.scalar] : valueAt(argument, m);
        words[dtype === "f32" ? "setFloat32" : "setInt32"](4 * place, value, true);
        return;
      }
      const [first, end] = argument.reach.map((each) => valueAt(each, m));
      if (first === end) {  // An empty matrix, which may have no memory at all.
        buffers.push(device.createBuffer({ size: 16, usage: GPUBufferUsage.STORAGE }));
        resources.push({ buffer: buffers.at(-1) });
        return;
      }
      // Only what the launch reaches is bound, which keeps a large array within the limit on bindings.
      const { buffer, offset } = arrays[argument.array];
      const origin = offset + valueAt(argument.offset, m);
      const start = origin + first - ((origin + first) % device.limits.minStorageBufferOffsetAlignment);
      resources.push({ buffer, offset: start, size: Math.min(roundUp(origin + end, 16), buffer.size) - start });
      words.setInt32(4 * place, (origin - start) / elementBytes(dtype), true);
    });
    uniforms.unmap();
    const pipeline = this.#pipelines[launch.kernel].get();
    const { layout } = this.#pipelines[launch.kernel];
    const bindings = device.createBindGroup({ layout, entries: resources.map((resource, binding) => ({ binding, resource })) });
    return { pipeline, bindings, buffers, blocks: valueAt(launch.blocks, m), layers: valueAt(launch.layers, m) };
  }
}

/** One kernel's pipeline, which is made when it is first asked for. */
class Pipeline {
  #device;
  #label;
  #code;
  #compiling;
  #compiled;

  constructor(device, kernel, code) {
    this.#device = device;
    this.#label = kernel.name;
    this.#code = code;
    const arrays = kernel.parameters.filter(({ kind }) => kind === "array");
    const types = ["uniform", ...arrays.map(({ written }) => (written ? "storage" : "read-only-storage"))];
    const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
    this.layout = device.createBindGroupLayout({ entries });
  }

  /** It returns at once. The device's queue waits for the compiler, and a failure is a validation error. */
  get() {
    return (this.#compiled ??= this.#device.createComputePipeline(this.#describe()));
  }

  compile() {
    return (this.#compiling ??= this.#compileInBackground());
  }

  async #compileInBackground() {
    if (this.#compiled) return;
    const descriptor = this.#describe();
    const error = (await descriptor.compute.module.getCompilationInfo()).messages.find(({ type }) => type === "error");
    if (error) throw new Error(`${this.#label}, line ${error.lineNum}: ${error.message}`);
    this.#compiled = await this.#device.createComputePipelineAsync(descriptor);
  }

  #describe() {
    const [device, label] = [this.#device, this.#label];
    const layout = device.createPipelineLayout({ bindGroupLayouts: [this.layout] });
    return { label, layout, compute: { module: device.createShaderModule({ label, code: this.#code }), entryPoint: "main" } };
  }
}

function checkSize(axis, size) {
  const [least, most] = [manifest.shape[axis === "m" ? "min_m" : axis], manifest.shape[axis]];
  if (!Number.isInteger(size) || size < least || size > most) {
    throw new Refusal("WRONG_SHAPE", axis, `must be ${least === most ? least : `from ${least} to ${most}`}, but is ${size}`);
  }
}

function checkedArrays(given) {
  const known = ["m", "n", "k", "scalars", ...manifest.arrays.flatMap(({ name, alias }) => (alias ? [alias, name] : name))];
  const unknown = Object.keys(given).find((key) => !known.includes(key));
  if (unknown) throw new Refusal("BAD_ARGUMENT", unknown, `is not one of ${known.join(", ")}`);
  const arrays = {};
  for (const array of manifest.arrays.filter(({ access }) => access !== "none")) {
    const { access, alignment, bytes } = array;
    const name = nameIn(given, array);
    const { buffer = given[name], offset = 0 } = given[name] ?? {};
    if (!(buffer?.usage & GPUBufferUsage.STORAGE) || buffer.mapState !== "unmapped") {
      throw new Refusal("BAD_ARGUMENT", name, "must be an unmapped GPUBuffer with the STORAGE usage");
    }
    if (!Number.isInteger(offset) || offset < 0 || offset % alignment || buffer.size % 4) {
      throw new Refusal("MISALIGNED", name, `needs an offset that is a multiple of ${alignment}, in a buffer of whole 4-byte words`);
    }
    const needed = valueAt(bytes, given.m);
    if (offset + needed > buffer.size) {
      throw new Refusal("TOO_SMALL", name, `needs ${needed} bytes, but has ${buffer.size - offset}`);
    }
    // Results come last. WebGPU forbids writing a buffer that is also read, even in another part.
    const other = access === "write" && Object.values(arrays).find((each) => each.buffer === buffer);
    if (other) throw new Refusal("OVERLAP", name, `is in the same buffer as ${other.name}`);
    arrays[array.name] = { buffer, offset, name };
  }
  return arrays;
}

/** Which of an array's two names the caller uses. */
function nameIn(given, { name, alias }) {
  if (!alias || given[name] === undefined) return alias ?? name;
  if (given[alias] !== undefined) throw new Refusal("BAD_ARGUMENT", name, `is another name for ${alias}; give only one`);
  return name;
}

function checkedScalars(given) {
  const named = { inf: Infinity, "-inf": -Infinity, nan: NaN };
  const scalars = Object.fromEntries(manifest.scalars.map(({ name, value }) => [name, named[value] ?? value]));
  for (const [name, value] of Object.entries(given)) {
    const dtype = manifest.scalars.find((each) => each.name === name)?.dtype;
    if (!dtype) throw new Refusal("BAD_ARGUMENT", name, "is not one of this kernel's scalars");
    if (typeof value !== "number" || (dtype === "i32" && value !== (value | 0))) {
      throw new Refusal("BAD_ARGUMENT", name, `must be a number of type ${dtype}, but is ${value}`);
    }
    scalars[name] = value;
  }
  return scalars;
}

function valueAt(piecewise, m) {
  if (typeof piecewise === "number") return piecewise;
  const [, base, perM] = piecewise.pieces.find(([last]) => m <= last);
  return base + perM * m;
}

const launchesAt = (m) => manifest.programs[valueAt(manifest.program, m)];
const roundUp = (size, step) => Math.ceil(size / step) * step;
const elementBytes = (dtype) => (dtype.endsWith("32") ? 4 : dtype.endsWith("16") ? 2 : 1);

export const manifest = @manifest@;

const sources = [
@sources@,
];
