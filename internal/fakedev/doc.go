// Package fakedev is a kernel and an adapter, mlx5 or EFA, for tests on Linux machines that have neither.
//
// The kernel's half checks each command as Linux 6.12's driver does, and says why when it refuses
// one. The adapter's half decodes doorbells, hands out the requests that they announce, and writes
// completions. It moves no data: a test that wants that does it from [Hooks].
//
// It shares no declaration of a descriptor with the providers, so that it can judge them. Its
// limits are plausible inventions, not read from a real adapter.
package fakedev
