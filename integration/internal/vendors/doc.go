// Package vendors runs libmlx5 and libefa, in a child process, on the same fake kernel that the
// providers run on. Its tests hold the providers to what those libraries do, and make bench times
// the two side by side.
package vendors
