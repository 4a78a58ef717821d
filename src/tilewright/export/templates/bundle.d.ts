export interface Bundle {
@each@
  readonly @entry@: Entry<@Entry@Arguments>;
@end@
  /** Compiles in the background what this m needs in each product that takes it, or else everything. */
  compile(m?: number): Promise<void>;
  destroy(): void;
}
