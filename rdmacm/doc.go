// Package rdmacm connects queue pairs by IP address, through the kernel's connection manager.
//
// The active side calls [Resolve], creates a QP on the route's device, posts receives, and calls
// [Route.Connect]. The passive side calls [Listen] and [Listener.Next], creates a QP on the
// request's device, posts receives, and calls [Request.Accept]. The application owns the devices and the
// QPs, and closes them.
//
// Read depths are always negotiated, from the QP's config: see package negotiation.
//
// For UD QPs, [Route.Lookup] and [Request.Answer] find a service, and [Route.Join] joins a
// multicast group.
//
// Everything is safe for concurrent use, and every Close can be called twice. The whole process
// shares two file descriptors. Events that one listener or connection leaves unread do not delay any
// other. On Soft-RoCE, the removal of an address that is in use can delay them all for 2 s. Errors
// match those of package uverbs, such as uverbs.ErrClosed and uverbs.ErrRemoved, and the kernel's errno.
package rdmacm
