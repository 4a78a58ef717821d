// Test data for @name@.js, and the answer in JavaScript's own arithmetic. Only index.html uses this.
//
// The factors are small integers times a power of two, so their sums are exact in any order. The epilogue is
// evaluated on intervals, which each inexact operation widens by what a correct kernel may lose.

const formula = @formula@;

// ---- Types

const roundToEven = (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x));

function integer(Storage, least, greatest) {
  const same = (x) => x;
  const round = (x) => Math.min(Math.max(roundToEven(x) || 0, least), greatest);
  return { Storage, least, encode: same, decode: same, round };
}

function narrowFloat(Storage, fractionBits, hasInfinity = true) {
  const [sign, one] = [2 ** (8 * Storage.BYTES_PER_ELEMENT - 1), 2 ** fractionBits];
  const bias = sign / one / 2 - 1;
  const firstSpecial = hasInfinity ? sign - one : sign - 1;
  const decode = (bits) => {
    const size = bits % sign;
    const finite = (size < one ? size : one + (size % one)) * 2 ** (Math.max(1, Math.floor(size / one)) - bias - fractionBits);
    return (bits < sign ? 1 : -1) * (size < firstSpecial ? finite : hasInfinity && size === firstSpecial ? Infinity : NaN);
  };
  const encode = (x) => {
    if (Number.isNaN(x)) return sign - 1;
    const exponent = Math.min(Math.max(Math.floor(Math.log2(Math.abs(x))), 1 - bias), bias + 2);
    const size = (exponent + bias - 1) * one + roundToEven(Math.abs(x) * 2 ** (fractionBits - exponent));
    return (x < 0 ? sign : 0) + Math.min(size, firstSpecial);
  };
  return { Storage, isFloat: true, encode, decode, round: (x) => decode(encode(x)) };
}

const TYPES = {
  f32: { Storage: Float32Array, isFloat: true, encode: (x) => x, decode: (x) => x, round: Math.fround },
  f16: narrowFloat(Uint16Array, 10),
  bf16: narrowFloat(Uint16Array, 7),
  e4m3: narrowFloat(Uint8Array, 3, false),
  e5m2: narrowFloat(Uint8Array, 2),
  i8: integer(Int8Array, -128, 127),
  u8: integer(Uint8Array, 0, 255),
  i16: integer(Int16Array, -32768, 32767),
  u16: integer(Uint16Array, 0, 65535),
  i32: integer(Int32Array, -(2 ** 31), 2 ** 31 - 1),
  u32: integer(Uint32Array, 0, 2 ** 32 - 1),
  bool: { ...integer(Uint8Array, 0, 1), round: (x) => +(x !== 0) },
};

// ---- The epilogue

const sigmoid = (x) => 1 / (1 + Math.exp(-x));

// By its Taylor series, whose terms all have one sign.
function normalCdf(x) {
  if (!(Math.abs(x) < 8)) return +(x > 0);
  let sum = 0;
  for (let term = x, odd = 3; sum + term !== sum; odd += 2) [sum, term] = [sum + term, (term * x * x) / odd];
  return 0.5 + (sum * Math.exp((-x * x) / 2)) / Math.sqrt(2 * Math.PI);
}

const EXACT = {
  neg: (x) => -x,
  abs: Math.abs,
  maximum: Math.max,
  minimum: Math.min,
  relu: (x) => Math.max(x, 0),
  round: roundToEven,
  float: (x) => x,
  where: (condition, x, y) => (condition ? x : y),
  lt: (x, y) => +(x < y),
  le: (x, y) => +(x <= y),
  gt: (x, y) => +(x > y),
  ge: (x, y) => +(x >= y),
  eq: (x, y) => +(x === y),
  ne: (x, y) => +(x !== y),
  and: (x, y) => x & y,
  or: (x, y) => x | y,
  xor: (x, y) => x ^ y,
  invert: (x) => ~x,
  floordiv: (x, y) => Math.floor(x / y),
};
const ROUNDED = {
  add: (x, y) => x + y,
  sub: (x, y) => x - y,
  mul: (x, y) => x * y,
  div: (x, y) => x / y,
  mod: (x, y) => x - y * Math.floor(x / y),
  sqrt: Math.sqrt,
};
const APPROXIMATE = {
  exp: Math.exp,
  log: Math.log,
  tanh: Math.tanh,
  pow: Math.pow,
  sigmoid,
  silu: (x) => x * sigmoid(x),
  gelu: (x) => x * normalCdf(x),
  gelu_tanh: (x) => x * sigmoid(Math.sqrt(8 / Math.PI) * x * (1 + 0.044715 * x * x)),
};

const point = (x) => ({ low: x, high: x });

/** Whether the corners fail to bound an operation, as across a jump or a pole. */
function isUnknown(op, args, corners) {
  if (op !== "where" && args.some(({ low }) => Number.isNaN(low))) return true;
  if (["and", "or", "xor"].includes(op)) return corners.length > 1;
  if (!["div", "floordiv", "mod"].includes(op)) return false;
  if (args[1].low <= 0 && args[1].high >= 0) return true;
  return op === "mod" && new Set(corners.map(([x, y]) => Math.floor(x / y))).size > 1;
}

function apply({ op, dtype, to }, args) {
  const operation = op === "cast" ? TYPES[to].round : (EXACT[op] ?? ROUNDED[op] ?? APPROXIMATE[op]);
  const ends = ({ low, high }) => (low === high ? [low] : low < 0 && high > 0 ? [low, 0, high] : [low, high]);
  const corners = args.reduce((lists, arg) => lists.flatMap((list) => ends(arg).map((end) => [...list, end])), [[]]);
  let values = corners.map((corner) => operation(...corner));
  if (dtype === "bool") {
    values = values.map((value) => value & 1);
    // Intervals that meet may be equal, though their ends are not. And NaN stands for an unknown value.
    const meet = (op === "eq" || op === "ne") && args[0].low <= args[1].high && args[1].low <= args[0].high;
    if (meet) values.push(+(op === "eq"));
    if (args.some(({ low }) => Number.isNaN(low))) values.push(0, 1);
  }
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const overflows = dtype === "i32" && !(low >= -(2 ** 31) && high < 2 ** 31);
  if (dtype !== "bool" && (overflows || isUnknown(op, args, corners))) return point(NaN);
  if (dtype !== "f32" || !(op in ROUNDED || op in APPROXIMATE)) return { low, high };
  // A shader compiler may reorder sums, so theirs is an error relative to the terms.
  const sizes = [low, high, ...(["add", "sub", "mod"].includes(op) ? corners.flat() : [])].map(Math.abs);
  const size = Math.max(...sizes.filter(Number.isFinite), 0);
  const error = op in ROUNDED ? size * 2 ** -21 + 2 ** -126 : size * 2 ** -17 + 2 ** -21;
  return { low: Math.fround(low - error), high: Math.fround(high + error) };
}

// ---- Data, and the check

function generator() {
  let state = 1;
  return (count) => Math.floor(((state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32) * count);
}

/** A typed array for each of the manifest's arrays. Results are filled with a pattern that the kernel must replace. */
export function makeData(manifest) {
  const { shape } = manifest;
  const random = generator();
  const data = {};
  for (const { name, dtype, access, axes, strides } of manifest.arrays) {
    const type = TYPES[dtype];
    const extents = [...shape.batch, ...axes.map((axis) => shape[axis])];
    const length = access === "none" ? 0 : extents.reduce((sum, extent, axis) => sum + (extent - 1) * strides[axis], 1);
    const array = (data[name] = new type.Storage(Math.ceil(length / 4) * 4));
    if (access === "write") {
      new Uint8Array(array.buffer).fill(0x7b);
      continue;
    }
    // B is scaled so that the sums stay in an activation's interesting range.
    const halvings = Math.min(Math.ceil(Math.log2(16 * shape.k + 1) / 2), dtype === "e4m3" ? 6 : 12);
    const scale = !type.isFloat ? 1 : axes[0] === "k" ? 2 ** -halvings : axes[1] === "k" ? 1 : 0.25;
    const numbers = dtype === "bool" ? [0, 1] : type.least === 0 ? [0, 1, 2, 3] : [-3, -2, -1, 1, 2, 3];
    const choices = numbers.map((number) => type.encode(number * scale));
    for (let place = 0; place < length; place++) array[place] = choices[random(choices.length)];
  }
  return data;
}

/** Every element if that takes moments; otherwise the corners, and others at random, a part of them on the edges. */
function* elements(extents, k) {
  const count = extents.reduce((product, extent) => product * extent);
  const affordable = Math.ceil(2 ** 26 / (k + 1024));
  if (count <= affordable) {
    for (let flat = 0; flat < count; flat++) {
      let rest = flat;
      yield extents.map((extent) => [rest % extent, (rest = Math.floor(rest / extent))][0]);
    }
    return;
  }
  const random = generator();
  for (let corner = 0; corner < 2 ** extents.length; corner++) yield extents.map((extent, axis) => ((corner >> axis) & 1) * (extent - 1));
  for (let sample = 0; sample < affordable; sample++) yield extents.map((extent) => (random(8) ? random(extent) : extent - 1));
}

/** Compares the results in `data` with the formula, for `m` rows. Gives how many elements it checked, and the first fault. */
export function check(manifest, data, m) {
  const { batch, n, k } = manifest.shape;
  const arrays = Object.fromEntries(manifest.arrays.map((array) => [array.name, array]));
  const scalars = Object.fromEntries(manifest.scalars.map(({ name, value }) => [name, Number(`${value}`.replace("inf", "Infinity"))]));
  const results = manifest.arrays.filter(({ access }) => access === "write");
  const place = (name, index) => index.reduce((sum, at, axis) => sum + at * arrays[name].strides[axis], 0);
  const read = (name, index) => TYPES[arrays[name].dtype].decode(data[name][place(name, index)]);
  const factors = {};
  for (const { name, dtype, axes } of manifest.arrays) {
    const { Storage, decode } = TYPES[dtype];
    if (!axes.includes("k")) continue;
    const table = TYPES[dtype].isFloat && dtype !== "f32" && Float32Array.from({ length: 256 ** Storage.BYTES_PER_ELEMENT }, (_, bits) => decode(bits));
    factors[name] = table ? new Float32Array(data[name]).map((bits) => table[bits]) : data[name];
  }

  function product(name, index) {
    const [a, b, outer] = [factors.a, factors[name], index.slice(0, -2)];
    const [stepA, stepB] = [arrays.a.strides.at(-1), arrays[name].strides.at(-2)];
    const [startA, startB] = [place("a", [...outer, index.at(-2), 0]), place(name, [...outer, 0, index.at(-1)])];
    let sum = 0;
    for (let step = 0; step < k; step++) sum += a[startA + step * stepA] * b[startB + step * stepB];
    return sum;
  }

  let checked = 0;
  for (const index of elements([...batch, m, n], k)) {
    const values = [];
    for (const node of formula.nodes) {
      if (node.op === "product") values[node.id] = point(product(node.name, index));
      else if (node.op === "array") values[node.id] = point(read(node.name, index));
      else if (node.op === "scalar") values[node.id] = point(TYPES[node.dtype].round(scalars[node.name]));
      else values[node.id] = apply(node, node.args.map((arg) => values[arg]));
    }
    for (const [number, { name, dtype }] of results.entries()) {
      const exact = values[formula.results[number]];
      const rounded = [exact.low, exact.high, Math.min(Math.max(0, exact.low), exact.high)].map(TYPES[dtype].round);
      const [low, high, found] = [Math.min(...rounded), Math.max(...rounded), read(name, index)];
      if (Number.isNaN(exact.low) || Number.isNaN(low)) continue;  // WGSL promises nothing about NaN.
      checked++;
      if (!(found >= low && found <= high)) {
        return { checked, fault: `${name}[${index}] is ${found}, but should be ${low === high ? low : `from ${low} to ${high}`}` };
      }
    }
  }
  return { checked, fault: checked ? null : "the formula gives no numbers for the test data" };
}
