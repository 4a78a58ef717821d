// The built kernels, and their queue. One thread at a time may use it.
typedef struct @name@_kernel @name@_kernel;

// Builds the kernels for the device of `queue`, which must run its commands in order. On failure *kernel is NULL.
@name@_status @name@_create(cl_command_queue queue, @name@_kernel** kernel);

// Queues the work. It neither flushes the queue nor waits.
@each@
@name@_status @entry@_run(@name@_kernel* kernel, const @entry@_arguments* arguments);
@end@

// It takes NULL too. Work that is already queued still runs.
void @name@_destroy(@name@_kernel* kernel);
