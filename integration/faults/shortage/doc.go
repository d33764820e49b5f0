// Package shortage tests what happens when file descriptors, lockable memory, a cgroup's quota or
// the room in a queue runs out, at each step of creating and connecting.
package shortage
