// Package removal tests what happens when the peer is killed, the device is
// removed or breaks, or its link or an address goes, with both ends in one guest.
package removal
