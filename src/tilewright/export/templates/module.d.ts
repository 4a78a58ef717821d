@banner@
// It needs the types of WebGPU itself: see README.md.

/** A buffer with the STORAGE usage, or its part from an offset in bytes. Only a written kernel heeds `size`. */
export type DeviceArray = GPUBuffer | { buffer: GPUBuffer; offset?: number; size?: number };
@each@

@arguments@
@end@

export interface BoundCall {
  /** Adds the work to a pass, any number of times. */
  encode(pass: GPUComputePassEncoder): void;
  destroy(): void;
}

export interface Entry<Arguments> {
  /** Checks the arguments, and submits the work to the device's queue. */
  run(given: Arguments): void;
  /** Checks the arguments, and prepares a call. */
  bind(given: Arguments): BoundCall;
  /** Compiles in the background what this m needs, or else every m. Without it, a first call waits for that. */
  compile(m?: number): Promise<void>;
}

@created@

/** Thrown before anything is queued. */
export class Refusal extends Error {
  private constructor();
  readonly code: "BAD_ARGUMENT" | "WRONG_SHAPE" | "MISALIGNED" | "TOO_SMALL" | "OVERLAP" | "UNSUPPORTED_DEVICE";
  /** The argument that is wrong. */
  readonly subject: string;
}

/** Compiles the pipelines that every m needs. */
export function create(device: GPUDevice): Promise<@Created@>;

/** An integer, or `base + perM * m` by the first piece that reaches m. */
export type FunctionOfM = number | { pieces: [lastM: number, base: number, perM: number][] };

export interface ArrayManifest {
  name: string;
  alias?: string;
  dtype: string;
  access: "read" | "write" | "none";
  [member: string]: unknown;
}

export type ProductManifest = {
  readonly name: string;
  readonly computes: string[];
  readonly shape: { batch: number[]; min_m: number; m: number; n: number; k: number };
  readonly arrays: (ArrayManifest & { bytes: FunctionOfM; weights?: { format: string; shape: number[]; file: string } })[];
};

export type WrittenManifest = { readonly name: string; readonly max_blocks: number[]; readonly arrays: ArrayManifest[] };

/** manifest.json, without the file names. */
export const manifest: @Manifest@ & {
  readonly needs: { limits: Record<string, number> };
  readonly [member: string]: unknown;
};
