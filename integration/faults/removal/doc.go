// Package removal tests what happens when the peer is killed, the device is removed or breaks, or a
// link or an address goes. Both ends run in one guest, each on its own device.
//
// Each fault is injected in three forms: while every kind of call is blocked, at seeded moments during
// traffic and set-up, and under ibpingpong, ibrping and ibperf. Soft-RoCE takes all three forms. mlx5
// does so in a soak, and otherwise takes one form on InfiniBand and another on RoCE, without ibperf.
// On EFA the only fault is removal, under SRD traffic and idle waits. The emulated adapters complete
// each request 1 ms after its doorbell.
//
// A call that the fault touches must fail with the true cause, and other calls must go on. The same
// process must then move data again, after re-creating the device if Soft-RoCE has stopped connecting.
//
// Deleting the interface under busy connections can deadlock Soft-RoCE on Linux 6.1, so there the busy
// calls send nothing through the connection manager. If another test meets that deadlock, a close or the
// deletion hangs, and the guest may stop with a task blocked in ucma_destroy_private_ctx.
package removal
