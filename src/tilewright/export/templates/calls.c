@tables@
@bits@
@each@

static inline @name@_status @entry@_check(const @name@_context* context, const @entry@_arguments* x) {
  (void)context;
  if (!x) return @name@_report(@NAME@_BAD_ARGUMENT, "arguments", "is null", 0);
@checks@
  const @name@_use uses[] = {
@uses@
  };
  return @name@_check_uses(uses, sizeof uses / sizeof *uses);
}

static inline @name@_status @entry@_launch_all(const @name@_context* context, const @entry@_arguments* x) {
  @name@_status status = @name@_success();
@launches@
  return status;
}
@end@
