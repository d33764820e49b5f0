// Package walk tests the public API by a seeded random walk, in which four goroutines share every object.
//
// The goroutines call every exported function and method of uverbs, work, rdmacm, rsocket and mad's
// transport. They also misuse them, with nil, closed and foreign objects, stale keys, bad numbers, ended
// contexts, and Close during a wait. Nothing may panic, race or hang, and each completion must match
// exactly one request. The list of calls is read from the source, so a new call needs a new step.
//
// The walk runs on Soft-RoCE under the race detector, where it revokes no key twice because that crashes
// the kernel. It runs without the race detector on the real mlx5 and EFA drivers, where in every other
// round the adapter works later than its doorbells. The walk over uverbs also runs on the fake adapters,
// under the race detector on the host.
package walk
