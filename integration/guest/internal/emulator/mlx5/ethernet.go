package mlx5

// RoCE needs the adapter's own network interface, so the Ethernet driver must
// start too. Its objects for steering are only numbered.

func init() {
	for _, kind := range []string{"TIS", "TIR", "RQT", "FLOW_GROUP", "FLOW_TABLE"} {
		handle(func(a *adapter, _, out record) status {
			a.last[kind]++
			setNumber(out, a.last[kind])
			return ok
		}, "CREATE_"+kind)
		handle(succeed, "DESTROY_"+kind, "MODIFY_"+kind)
	}
	handle(succeed, "SET_FLOW_TABLE_ROOT", "SET_FLOW_TABLE_ENTRY", "DELETE_FLOW_TABLE_ENTRY",
		"QUERY_VNIC_ENV", "SET_L2_TABLE_ENTRY", "DELETE_L2_TABLE_ENTRY")
	handle(func(a *adapter, in, _ record) status { // the interface takes its MTU from what it reads back
		if in.has("modify_nic_vport_context_in.field_select.mtu") {
			a.mtu = in.get64("modify_nic_vport_context_in.nic_vport_context.mtu")
		}
		return ok
	}, "MODIFY_NIC_VPORT_CONTEXT")
	handle(func(a *adapter, _, out record) status {
		out.set("query_vport_state_out.admin_state", 1)
		if a.up() {
			out.set("query_vport_state_out.state", 1)
		}
		return ok
	}, "QUERY_VPORT_STATE")
	handle(func(a *adapter, _, out record) status {
		out.from("query_nic_vport_context_out.nic_vport_context").fill(values{
			"nic_vport_context.system_image_guid":                a.guid,
			"nic_vport_context.mtu":                              a.mtu,
			"nic_vport_context.node_guid":                        a.guid,
			"nic_vport_context.port_guid":                        a.guid,
			"nic_vport_context.permanent_address.mac_addr_47_32": 0x0200,
			"nic_vport_context.permanent_address.mac_addr_31_0":  a.guid & 0xffffff,
		})
		return ok
	}, "QUERY_NIC_VPORT_CONTEXT")
}

func (a *adapter) addEthernetCaps() {
	a.caps[capsGeneral].fill(values{
		"cmd_hca_cap.ib_virt":                 0,
		"cmd_hca_cap.cq_moderation":           1,
		"cmd_hca_cap.roce":                    1,
		"cmd_hca_cap.eth_net_offloads":        1,
		"cmd_hca_cap.nic_flow_table":          1,
		"cmd_hca_cap.log_max_rqt_size":        8,
		"cmd_hca_cap.log_max_current_uc_list": 7,
		"cmd_hca_cap.log_max_current_mc_list": 7,
		"cmd_hca_cap.log_max_vlan_list":       7,
	})
	a.caps[capsRoCE].fill(values{
		"roce_cap.l3_type":                 0b111, // GRH, IPv4, IPv6
		"roce_cap.roce_version":            0b101, // v1, v2
		"roce_cap.roce_address_table_size": roceGIDs,
		"roce_cap.r_roce_min_src_udp_port": 0xc000,
		"roce_cap.r_roce_max_src_udp_port": 0xffff,
	})
	a.caps[capsEthernet].fill(values{
		"per_protocol_networking_offload_caps.csum_cap":              1,
		"per_protocol_networking_offload_caps.self_lb_en_modifiable": 1,
		"per_protocol_networking_offload_caps.vlan_cap":              1,
		"per_protocol_networking_offload_caps.max_lso_cap":           16,
		"per_protocol_networking_offload_caps.rss_ind_tbl_cap":       8,
	})
	a.caps[capsFlowTable].part("flow_table_nic_cap.flow_table_properties_nic_receive").fill(values{
		"flow_table_prop_layout.ft_support":                 1,
		"flow_table_prop_layout.max_ft_level":               255,
		"flow_table_prop_layout.log_max_ft_size":            24,
		"flow_table_prop_layout.modify_root":                1,
		"flow_table_prop_layout.flow_modify_en":             1,
		"flow_table_prop_layout.flow_table_modify":          1,
		"flow_table_prop_layout.identified_miss_table_mode": 1,
	})
}
