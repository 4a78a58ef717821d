struct @stream@;

// Queues the product on `stream`, a @alias@ of the current device. It allocates nothing and never waits,
// so a graph can capture it. Any thread may call it.
@name@_status @name@_run(const @name@_arguments* arguments, struct @stream@* stream);
