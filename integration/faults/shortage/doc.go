// Package shortage tests what happens when file descriptors, lockable memory, a cgroup's quota, an
// adapter's firmware resources or the room in a queue run out, on Soft-RoCE, mlx5 and EFA.
//
// It takes each step of opening, creating and connecting with room for none of a resource, then for
// one, and so on until the step succeeds. Each failure must name the shortage and leave nothing behind.
// Other tests fill every kind of queue, a listener's backlog and a multicast group.
package shortage
