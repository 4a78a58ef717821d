// Test data for @name@.js, and the bounds that its results must keep to. Only index.html uses this.
//
// The bounds were computed at export, from the same data, and allow for what a correct kernel may lose in rounding.

// Each product has, by its name:
// - `arrays`. For each: its typed array, its length, and the patterns that fill it at random, unless it has `values`.
//   Narrow floats are raw bits.
// - `samples`. For each m to check, and each result: some indices along each axis, and the least and greatest values at
//   their crossings. A result is left out if it reduces so much that its bounds were too costly to compute.
export const products = @products@;

function hash(x) {
  for (let round = 0; round < 2; round++) x = Math.imul(x ^ (x >>> 16), 0x45d9f3b);
  return (x ^ (x >>> 16)) >>> 0;
}

/** A typed array for each of the manifest's arrays, but for quantised weights. Results hold a pattern that must be replaced. */
export function makeData(manifest) {
  const { arrays } = products[manifest.name];
  const data = {};
  for (const [number, { name, access, weights }] of manifest.arrays.entries()) {
    if (weights) continue;
    const { storage, length, patterns, values } = arrays[name];
    const array = (data[name] = new globalThis[storage](Math.ceil(length / 4) * 4));
    if (access === "write") {
      new Uint8Array(array.buffer).fill(0x7b);
      continue;
    }
    for (let place = 0; place < length; place++) {
      array[place] = values?.[place] ?? patterns[hash((place % @period@) + number * @period@) % patterns.length];
    }
  }
  return data;
}

/** Compares the results in `data` with one of the samples. Gives how many elements it checked, and the first failure. */
export function check(manifest, data, { results }) {
  const { arrays } = products[manifest.name];
  let checked = 0;
  for (const { name, strides } of manifest.arrays.filter(({ name }) => name in results)) {
    const { indices, bounds } = results[name];
    const elements = indices.reduce((outer, axis) => outer.flatMap((index) => axis.map((at) => [...index, at])), [[]]);
    const { storage, signBit } = arrays[name];
    const decode = (text) => new globalThis[storage](Uint8Array.from(atob(text), (each) => each.charCodeAt(0)).buffer);
    // A narrow float's bits are a sign and a magnitude, which are ordered as its values are.
    const rank = (x) => (signBit && x >= signBit ? signBit - x : x);
    const show = (x) => (signBit ? `0x${x.toString(16)}` : x);
    const [lows, highs] = bounds.map(decode);
    for (const [number, index] of elements.entries()) {
      const [low, high] = [lows[number], highs[number]];
      if (rank(low) > rank(high)) continue;  // WGSL promises nothing about this one, such as a NaN.
      checked++;
      const found = data[name][index.reduce((place, at, axis) => place + at * strides[axis], 0)];
      if (!(rank(found) >= rank(low) && rank(found) <= rank(high))) {
        const wanted = low === high ? show(low) : `from ${show(low)} to ${show(high)}`;
        return { checked, failure: `${name}[${index}] is ${show(found)}, but should be ${wanted}` };
      }
    }
  }
  return { checked, failure: checked || !Object.keys(results).length ? null : "the formula gives no numbers for the test data" };
}
