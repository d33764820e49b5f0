// Package mad sends and receives InfiniBand management datagrams (MADs).
//
// A [Client] matches responses to concurrent requests, and a [Server] answers
// requests. Both work over a [Transport]; the real one is a [Port], which
// [Open] returns. The subpackages hold each class's attributes and queries:
// sa (subnet administration), smp (subnet management), perf (counters) and cm
// (connection management).
//
// Numbers are in host order, and an attribute's fields are named as in the
// InfiniBand specification. LIDs, GUIDs, keys and states have package uverbs'
// types. A type whose name ends in Code holds the wire's code for a value, not
// the value. A GID is a [net/netip.Addr]: the zero Addr stands for the all-zero
// GID, an IPv4 address is encoded in its IPv4-mapped form, and decoding leaves it
// in that form. Encoding a value too large for its field is an error, and so is
// decoding input of the wrong length.
//
// Clients and ports are safe for concurrent use, and every Close can be called
// twice. Errors match those of package uverbs, such as uverbs.ErrClosed,
// uverbs.ErrRemoved and uverbs.ErrInvalid.
package mad
