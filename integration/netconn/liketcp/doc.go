// Package liketcp runs ordinary programs over TCP and over package rsocket, and compares what becomes of them.
package liketcp
