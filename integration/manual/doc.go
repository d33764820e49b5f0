// Package manual holds the README and docs/ to the code. It has only tests.
package manual
