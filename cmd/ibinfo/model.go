package main

import (
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/uverbs"
)

// A device is everything that ibinfo reports about a device. JSON names follow ibv_devinfo's where it has one.
type device struct {
	Name        string `json:"name"`
	Driver      string `json:"driver"`
	Type        string `json:"node_type"`
	Firmware    string `json:"fw_ver"`
	NodeGUID    string `json:"node_guid"`
	SystemGUID  string `json:"sys_image_guid"`
	PCIAddress  string `json:"pci_address,omitempty"`
	NUMANode    *int   `json:"numa_node,omitempty"`
	Node        string `json:"device_path,omitempty"`
	HasProvider bool   `json:"has_provider"`
	// Error says why the device could not be opened, or else the first query that failed.
	Error string `json:"error,omitempty"`
	*limits
	Ports []port `json:"ports"`

	err error
}

// limits holds the device's attributes that need it open.
type limits struct {
	Transports        []string `json:"transports"`
	MaxInline         *int     `json:"max_inline_data,omitempty"`
	VendorID          uint32   `json:"vendor_id"`
	VendorPartID      uint32   `json:"vendor_part_id"`
	HardwareVersion   uint32   `json:"hw_ver"`
	PortCount         int      `json:"phys_port_cnt"`
	CompletionVectors int      `json:"num_comp_vectors"`
	Capabilities      hex      `json:"device_cap_flags_ex"`
	Atomicity         string   `json:"atomic_cap"`
	PageSizes         hex      `json:"page_size_cap"`
	MaxMRSize         hex      `json:"max_mr_size"`
	MaxPDs            int      `json:"max_pd"`
	MaxMRs            int      `json:"max_mr"`
	MaxMWs            int      `json:"max_mw"`
	MaxAHs            int      `json:"max_ah"`
	MaxCQs            int      `json:"max_cq"`
	MaxCQDepth        int      `json:"max_cqe"`
	MaxQPs            int      `json:"max_qp"`
	MaxQPDepth        int      `json:"max_qp_wr"`
	MaxSGE            int      `json:"max_sge"`
	MaxReadSGE        int      `json:"max_sge_rd"`
	MaxSRQs           int      `json:"max_srq"`
	MaxSRQDepth       int      `json:"max_srq_wr"`
	MaxSRQSGE         int      `json:"max_srq_sge"`
	MaxIssued         int      `json:"max_qp_init_rd_atom"`
	MaxServed         int      `json:"max_qp_rd_atom"`
	MaxServedInAll    int      `json:"max_res_rd_atom"`
	MaxGroups         int      `json:"max_mcast_grp"`
	MaxGroupQPs       int      `json:"max_mcast_qp_attach"`
	MaxGroupQPsInAll  int      `json:"max_total_mcast_qp_attach"`
	MaxPKeys          int      `json:"max_pkeys"`
	ACKDelay          int      `json:"local_ca_ack_delay"`
}

type port struct {
	Number        int         `json:"port"`
	State         string      `json:"state"`
	PhysicalState string      `json:"phys_state"`
	LinkLayer     string      `json:"link_layer"`
	Rate          uverbs.Rate `json:"rate_bits_per_sec"`
	LID           uverbs.LID  `json:"port_lid"`
	SMLID         uverbs.LID  `json:"sm_lid"`
	Interface     string      `json:"interface,omitempty"`
	*portLimits
	GIDs     []gid             `json:"gids"`
	PKeys    []uverbs.PKey     `json:"pkeys"`
	Counters map[string]uint64 `json:"counters,omitempty"`

	info uverbs.PortInfo
}

// portLimits holds the port's attributes that need an open device.
type portLimits struct {
	ActiveMTU      uverbs.MTU `json:"active_mtu"`
	MaxMTU         uverbs.MTU `json:"max_mtu"`
	Lanes          int        `json:"active_width"`
	MaxMessageSize int        `json:"max_msg_sz"`
	LMC            int        `json:"port_lmc"`
	SMServiceLevel uint8      `json:"sm_sl"`
	SubnetTimeout  int        `json:"subnet_timeout"`
	DataLanes      int        `json:"max_vl_num"`
	GIDTableSize   int        `json:"gid_tbl_len"`
	PKeyTableSize  int        `json:"pkey_tbl_len"`
	PKeyViolations uint32     `json:"bad_pkey_cntr"`
	QKeyViolations uint32     `json:"qkey_viol_cntr"`
	Capabilities   hex        `json:"port_cap_flags"`
	Capabilities2  hex        `json:"port_cap_flags2"`
}

type gid struct {
	Index     int        `json:"index"`
	Addr      netip.Addr `json:"gid"`
	Type      string     `json:"type"`
	Interface string     `json:"interface,omitempty"`
}

// hex is a mask or a size that a JSON number might not hold exactly.
type hex uint64

func (h hex) String() string               { return fmt.Sprintf("%#x", uint64(h)) }
func (h hex) MarshalText() ([]byte, error) { return []byte(h.String()), nil }
