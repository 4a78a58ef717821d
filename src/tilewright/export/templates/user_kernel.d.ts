export type @Entry@Arguments = {
  /** @grid@ */
  blocks: number | readonly [x: number, y?: number, z?: number];
@members@
};
