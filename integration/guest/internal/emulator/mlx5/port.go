package mlx5

import "github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"

type gid [16]byte

const (
	managerLID   = 1
	subnetPrefix = 0xfe80 << 48
	otherPrefix  = 0xfec0 << 48
	portDown     = 1
	portActive   = 4
	portNewLID   = 6
	portNewGUID  = 8
	portPolling  = 2
	portLinkUp   = 5
	portHasCM    = 1 << 16
	defaultPKey  = 0xffff
)

// Port registers.
const (
	regPMTU = 0x5003
	regPTYS = 0x5004
	regPAOS = 0x5006
	regPVLC = 0x500f
)

func init() {
	handle(func(a *adapter, _, out record) status {
		state, physical := uint64(portActive), uint64(portLinkUp)
		if !a.up() {
			state, physical = portDown, portPolling
		}
		out.part("query_hca_vport_context_out.hca_vport_context").fill(values{
			"hca_vport_context.port_physical_state":    physical,
			"hca_vport_context.port_state":             state,
			"hca_vport_context.vport_state":            state,
			"hca_vport_context.system_image_guid":      a.guid,
			"hca_vport_context.node_guid":              a.guid,
			"hca_vport_context.port_guid":              a.guid,
			"hca_vport_context.cap_mask1":              portHasCM,
			"hca_vport_context.cap_mask1_field_select": portHasCM,
			"hca_vport_context.lid":                    uint64(a.lid),
			"hca_vport_context.sm_lid":                 managerLID,
			"hca_vport_context.subnet_timeout":         18,
		})
		if a.Is(pci.Virtual) {
			out.part("query_hca_vport_context_out.hca_vport_context").set("hca_vport_context.grh_required", 1)
		}
		return ok
	}, "QUERY_HCA_VPORT_CONTEXT")
	handle(func(a *adapter, in, out record) status {
		g := a.gid(in.get("query_hca_vport_gid_in.gid_index"))
		out.set("query_hca_vport_gid_out.gids_num", 1)
		copy(out.from("query_hca_vport_gid_out.gid[0]"), g[:])
		return ok
	}, "QUERY_HCA_VPORT_GID")
	handle(func(_ *adapter, in, out record) status {
		if in.get("query_hca_vport_pkey_in.pkey_index") == 0 {
			out.set("query_hca_vport_pkey_out.pkey[0].pkey", defaultPKey)
		}
		return ok
	}, "QUERY_HCA_VPORT_PKEY")
	handle(succeed, "MODIFY_HCA_VPORT_CONTEXT")
	handle((*adapter).accessRegister, "ACCESS_REG")
}

func (a *adapter) up() bool { return !a.Is(pci.PortDown) && !a.disabled }

// hears reports whether what an adapter sends can arrive. What it sends to itself shares its link's fate.
func (a *adapter) hears(from *adapter) bool {
	return a.link == from.link && a.up() && from.up() && !a.Is(pci.Dropping) && !from.Is(pci.Dropping)
}

// announcePort raises the event for the port's state. Its subtypes are numbered as the states are.
func (a *adapter) announcePort() {
	state := byte(portActive)
	if !a.up() {
		state = portDown
	}
	a.announce(state)
}

func (a *adapter) announce(subtype byte) {
	a.listener(eventPortChange).postSubtype(eventPortChange, subtype, []byte{8: 1 << 4})
}

// gid returns an entry of the port's table. On InfiniBand only the first has a GUID.
func (a *adapter) gid(index uint32) (g gid) {
	if a.link == Ethernet {
		return a.roceTable[index%roceGIDs].gid
	}
	be.PutUint64(g[:], subnetPrefix)
	if a.Is(pci.Moved) {
		be.PutUint64(g[:], otherPrefix)
	}
	if index == 0 {
		be.PutUint64(g[8:], a.guid)
	}
	return g
}

// accessRegister answers for the link. Other registers read back what was sent.
func (a *adapter) accessRegister(in, out record) status {
	data := out.from("access_register_out.register_data[0]")
	copy(data, in.from("access_register_in.register_data[0]"))
	switch in.get("access_register_in.register_id") {
	case regPMTU:
		mtu := map[Link]uint64{InfiniBand: 4096, Ethernet: 10000}[a.link]
		data.fill(values{"pmtu_reg.max_mtu": mtu, "pmtu_reg.oper_mtu": mtu})
	case regPTYS: // 100 Gb/s either way
		data.fill(values{"ptys_reg.ib_link_width_oper": 1 << 2, "ptys_reg.ib_proto_oper": 1 << 5, "ptys_reg.eth_proto_oper": 1 << 20})
	case regPAOS:
		const write, up, down = 0, 1, 2
		if disable := data.get("paos_reg.admin_status") != up; modifier(in) == write && disable != a.disabled {
			a.disabled = disable
			a.announcePort()
		}
		state := map[bool]uint64{true: up, false: down}
		data.fill(values{"paos_reg.admin_status": state[!a.disabled], "paos_reg.oper_status": state[a.up()]})
	case regPVLC:
		data.set("pvlc_reg.vl_hw_cap", 4) // the driver takes only 1, 2, 4, 8 or 15
	}
	return ok
}
