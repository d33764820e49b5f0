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
	return enumName(t, "NodeType", "Channel Adapter", "Switch", "Router")
}

func stateText(s uverbs.PortState) string {
	return enumName(s, "PortState", "Down", "Initialize", "Armed", "Active")
}

func physicalText(s uverbs.PhysicalState) string {
	return enumName(s, "PhysicalState", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp", "LinkErrorRecovery", "PhyTest")
}

// enumName names a value that counts from 1.
func enumName[T ~uint8](v T, typeName string, names ...string) string {
	if v == 0 || int(v) > len(names) {
		return fmt.Sprintf("%s(%d)", typeName, uint8(v))
	}
	return names[v-1]
}
