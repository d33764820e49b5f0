// Package fakedev is a kernel and an adapter, mlx5 or EFA, for tests on Linux machines that have neither.
//
// It is for what the real drivers in the test guest cannot give: the comparison with the vendors'
// libraries, native timing, the race detector, fuzzing, and a device that misbehaves.
//
// The kernel's half records each command, and refuses only what it could not carry out. The
// adapter's half decodes doorbells, hands out the requests that they announce, and writes
// completions. It moves no data: a test that wants that does it from [Hooks].
//
// It shares no declaration of a descriptor with the providers, so that it can judge them. Its
// limits are plausible inventions, not read from a real adapter.
package fakedev
