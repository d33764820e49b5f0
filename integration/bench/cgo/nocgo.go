//go:build !linux || !cgo

package main

import "log"

func main() { log.Fatal("this peer needs Linux and cgo") }
