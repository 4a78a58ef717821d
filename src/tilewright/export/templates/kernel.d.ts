export interface Kernel extends Entry<Arguments> {
  destroy(): void;
}
