package main

import (
	"fmt"

	"github.com/goverbs/goverbs/uverbs"
)

// Ibquery writes GUIDs, states and kinds of node as infiniband-diags does, so
// that its output can be compared with theirs, and a GUID can be given back to
// it as a target.

func guidText(g uverbs.GUID) string { return fmt.Sprintf("0x%016x", uint64(g)) }

func nodeText(t uverbs.NodeType) string {
	return word(t, "NodeType", "Channel Adapter", "Switch", "Router")
}

func stateText(s uverbs.PortState) string {
	return word(s, "PortState", "Down", "Initialize", "Armed", "Active")
}

func physicalText(s uverbs.PhysicalState) string {
	return word(s, "PhysicalState", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp", "LinkErrorRecovery", "PhyTest")
}

// word names a value that counts from 1.
func word[T ~uint8](v T, typeName string, words ...string) string {
	if v == 0 || int(v) > len(words) {
		return fmt.Sprintf("%s(%d)", typeName, uint8(v))
	}
	return words[v-1]
}
