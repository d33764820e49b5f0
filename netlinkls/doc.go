// Package netlinkls answers the kernel's queries for InfiniBand paths.
//
// Before the kernel asks the subnet administrator for a path, it asks a local
// service over RDMA netlink. A [Server] is that service, and gives each request
// to a [PathResolver]. If that fails, the kernel is told at once, and asks the
// administrator itself. The kernel also asks for the GIDs of IP addresses that
// lie behind a gateway, which an [AddrResolver] answers.
//
// A server needs CAP_NET_ADMIN and the host's own network namespace. The kernel
// takes the first reply from anyone, so a host should run only one.
package netlinkls
