// Package removal tests what happens when the peer is killed, the device is
// deleted or an address is removed, with both ends in one guest.
package removal
