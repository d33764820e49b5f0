// Package liketcp runs a server and two clients over TCP, and again over package rsocket with its
// defaults. Both runs must have the same outcomes. The programs run as nobody, with 8 MiB of locked memory.
//
// They dial a closed port, let a read time out, and use HTTP/1.1, HTTP/2 over TLS and gRPC. Over 100
// clients connect at once, and some exit straight after Close or CloseWrite. Most steps begin in an
// outage, which loses every packet from the clients for at least 0.1 s. Between outages, Soft-RoCE and
// Soft-iWARP lose 1% of packets each way. The emulated mlx5 has only the outages.
package liketcp
