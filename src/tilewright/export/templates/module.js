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
  const entries = manifest.entries ?? [manifest];
  const uses = (number) => (launches) => launches.some(({ kernel }) => kernel === number);
  const isAlwaysUsed = (_, number) => entries.some(({ programs }) => programs.every(uses(number)));
  await Promise.all(pipelines.filter(isAlwaysUsed).map((pipeline) => pipeline.compile()));

  // A device's work runs in order, so all calls can share it.
  const workspace = device.createBuffer({ size: roundUp(manifest.workspace.bytes || 1, 16), usage: GPUBufferUsage.STORAGE });
  const destroy = () => workspace.destroy();
  const named = Object.fromEntries(entries.map((entry) => [entry.name, new Entry(device, entry, pipelines, workspace)]));
  if (!manifest.entries) return Object.assign(named[manifest.name], { destroy });
  async function compile(m) {
    const takers = entries.filter(({ shape }) => shape && (m === undefined || (shape.min_m <= m && m <= shape.m)));
    if (m !== undefined && !takers.length) throw new Refusal("WRONG_SHAPE", "m", `is ${m}, which no entry takes`);
    await Promise.all(takers.map(({ name }) => named[name].compile(m)));
  }
  return { ...named, compile, destroy };
}

/** A product, which has a `shape`, or a written kernel. */
class Entry {
  #device;
  #entry;
  #pipelines;
  #workspace;

  constructor(device, entry, pipelines, workspace) {
    this.#device = device;
    this.#entry = entry;
    this.#pipelines = pipelines;
    this.#workspace = workspace;
  }

  /** Checks the arguments, and submits the work to the device's queue. */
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
    const entry = this.#entry;
    const { m, grid, scalars } = (entry.shape ? productCall : writtenCall)(entry, given ?? {});
    const arrays = { ...checkedArrays(this.#device, entry, given), workspace: { buffer: this.#workspace, offset: 0 } };
    const dispatches = launchesAt(entry, m).map((launch) => ({
      ...this.#prepare(launch, m, arrays, scalars),
      blocks: grid ?? [valueAt(launch.blocks, m), 1, valueAt(launch.layers, m)],
    }));
    return {
      encode(pass) {
        for (const { pipeline, bindings, blocks } of dispatches) {
          pass.setPipeline(pipeline);
          pass.setBindGroup(0, bindings);
          pass.dispatchWorkgroups(...blocks);
        }
      },
      destroy: () => dispatches.forEach(({ buffers }) => buffers.forEach((buffer) => buffer.destroy())),
    };
  }

  /** Compiles in the background what this m needs, or else every m. Without it, a first call waits for that. */
  async compile(m) {
    const entry = this.#entry;
    if (m !== undefined && entry.shape) checkSize(entry, "m", m);
    const launches = m === undefined ? entry.programs.flat() : launchesAt(entry, m);
    await Promise.all(launches.map(({ kernel }) => this.#pipelines[kernel].compile()));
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
      const [first, end] = argument.reach?.map((each) => valueAt(each, m)) ?? [0, arrays[argument.array].size];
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
    return { pipeline, bindings, buffers };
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

function productCall(entry, given) {
  for (const axis of ["m", "n", "k"]) checkSize(entry, axis, given[axis]);
  checkNames(entry, given, ["m", "n", "k", "scalars"]);
  const named = { inf: Infinity, "-inf": -Infinity, nan: NaN };
  const scalars = Object.fromEntries(entry.scalars.map(({ name, value }) => [name, named[value] ?? value]));
  for (const [name, value] of Object.entries(given.scalars ?? {})) {
    const scalar = entry.scalars.find((each) => each.name === name);
    if (!scalar) throw new Refusal("BAD_ARGUMENT", name, "is not one of this kernel's scalars");
    scalars[name] = checkedScalar(scalar, value);
  }
  return { m: given.m, scalars };
}

function writtenCall(entry, given) {
  checkNames(entry, given, ["blocks", ...entry.scalars.map(({ name }) => name)]);
  const [grid, limits] = [[given.blocks].flat(), entry.max_blocks];
  const fits = (count, axis) => Number.isInteger(count) && count >= 1 && count <= (limits[axis] ?? 1);
  if (!grid.length || grid.length > 3 || !grid.every(fits)) {
    throw new Refusal("WRONG_SHAPE", "blocks", `must be from 1 to ${limits.join(" by ")}, but is ${grid.join(" by ") || given.blocks}`);
  }
  return { grid, scalars: Object.fromEntries(entry.scalars.map((each) => [each.name, checkedScalar(each, given[each.name])])) };
}

function checkSize({ shape }, axis, size) {
  const [least, most] = [shape[axis === "m" ? "min_m" : axis], shape[axis]];
  if (!Number.isInteger(size) || size < least || size > most) {
    throw new Refusal("WRONG_SHAPE", axis, `must be ${least === most ? least : `from ${least} to ${most}`}, but is ${size}`);
  }
}

function checkNames({ arrays }, given, others) {
  const known = [...others, ...arrays.flatMap(({ name, alias }) => (alias ? [alias, name] : name))];
  const unknown = Object.keys(given).find((key) => !known.includes(key));
  if (unknown) throw new Refusal("BAD_ARGUMENT", unknown, `is not one of ${known.join(", ")}`);
}

function checkedScalar({ name, dtype, multiple_of: multiple = 1, minimum }, value) {
  if (typeof value !== "number" || (dtype === "i32" && value !== (value | 0)) || (dtype === "u32" && value !== value >>> 0)) {
    throw new Refusal("BAD_ARGUMENT", name, `must be a number of type ${dtype}, but is ${value}`);
  }
  if (multiple > 1 && value % multiple) throw new Refusal("WRONG_SHAPE", name, `must be a multiple of ${multiple}, but is ${value}`);
  if (value < (minimum ?? -Infinity)) throw new Refusal("WRONG_SHAPE", name, `must be at least ${minimum}, but is ${value}`);
  return value;
}

function checkedArrays(device, entry, given) {
  const arrays = {};
  for (const array of entry.arrays.filter(({ access }) => access !== "none")) {
    const { access, alignment, bytes } = array;
    const name = nameIn(given, array);
    const { buffer = given[name], offset = 0 } = given[name] ?? {};
    if (!(buffer?.usage & GPUBufferUsage.STORAGE) || buffer.mapState !== "unmapped") {
      throw new Refusal("BAD_ARGUMENT", name, "must be an unmapped GPUBuffer with the STORAGE usage");
    }
    if (!Number.isInteger(offset) || offset < 0 || offset % alignment || buffer.size % 4) {
      throw new Refusal("MISALIGNED", name, `needs an offset that is a multiple of ${alignment}, in a buffer of whole 4-byte words`);
    }
    const size = entry.shape ? valueAt(bytes, given.m) : boundBytes(device, array, given[name]);
    if (offset + size > buffer.size) {
      throw new Refusal("TOO_SMALL", name, `needs ${size} bytes, but has ${buffer.size - offset}`);
    }
    // WebGPU forbids writing a buffer that is also read, even in another part.
    const isWritten = access === "write";
    const other = Object.values(arrays).find((each) => each.buffer === buffer && (isWritten || each.isWritten));
    if (other) throw new Refusal("OVERLAP", name, `is in the same buffer as ${other.name}`);
    arrays[array.name] = { buffer, offset, size, name, isWritten };
  }
  return arrays;
}

/** A written kernel may touch all that it is given, and needs one access's worth. */
function boundBytes({ limits }, { name, alignment }, given) {
  const { buffer, offset = 0, size = buffer.size - offset } = given.buffer ? given : { buffer: given };
  if (!Number.isInteger(size)) throw new Refusal("BAD_ARGUMENT", name, `must have a size in whole bytes, but has ${size}`);
  if (size + (offset % limits.minStorageBufferOffsetAlignment) > limits.maxStorageBufferBindingSize) {
    throw new Refusal("UNSUPPORTED_DEVICE", name, "exceeds the device's maxStorageBufferBindingSize; give it a smaller size");
  }
  return Math.max(size, alignment);
}

/** Which of an array's two names the caller uses. */
function nameIn(given, { name, alias }) {
  if (!alias || given[name] === undefined) return alias ?? name;
  if (given[alias] !== undefined) throw new Refusal("BAD_ARGUMENT", name, `is another name for ${alias}; give only one`);
  return name;
}

function valueAt(piecewise, m) {
  if (typeof piecewise === "number") return piecewise;
  const [, base, perM] = piecewise.pieces.find(([last]) => m <= last);
  return base + perM * m;
}

const launchesAt = ({ programs, program }, m) => programs[valueAt(program, m)];
const roundUp = (size, step) => Math.ceil(size / step) * step;
const elementBytes = (dtype) => (dtype.endsWith("32") ? 4 : dtype.endsWith("16") ? 2 : 1);

export const manifest = @manifest@;

const sources = [
@sources@,
];
