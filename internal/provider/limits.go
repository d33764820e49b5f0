package provider

import "fmt"

// MaxEntries is the most that a ring may have whose size the kernel chooses. The largest that a
// driver makes is Soft-iWARP's deepest CQ, of 2^22.
const MaxEntries = 1 << 23

// CheckGranted refuses a queue that the kernel has made smaller than was asked.
func CheckGranted(what string, got int, want uint32) error {
	if got < int(want) {
		return fmt.Errorf("the kernel made %s %d, and %d was asked for", what, got, want)
	}
	return nil
}

// CheckQPNumber refuses a number that no packet can carry.
func CheckQPNumber(number uint32) error {
	if number >= 1<<24 {
		return fmt.Errorf("the kernel gave the QP the number %#x, which has more than 24 bits", number)
	}
	return nil
}
