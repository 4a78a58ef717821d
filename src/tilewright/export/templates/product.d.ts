/** The numbers in the formula. */
export type @Entry@Scalars = @scalars@;

/** @summary@ Strides are in elements. */
export type @Entry@Arguments = {
  /** @rows@ */
  m: number;
  /** n = @n@ */
  n: number;
  /** k = @k@ */
  k: number;
@arrays@
  scalars?: @Entry@Scalars;
}@aliased@;
