// Package manual checks the README, CONTRIBUTING.md, the changelog and docs/ against the code. It has only tests.
package manual
