struct @stream@;

// Queues the work on `stream`, a @alias@ of the current device. It allocates nothing and never waits,
// so a graph can capture it. Any thread may call it.
@each@
@name@_status @entry@_run(const @entry@_arguments* arguments, struct @stream@* stream);
@end@
