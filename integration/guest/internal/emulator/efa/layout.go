//go:build ignore

// This is the input of cgo -godefs, which writes layout_gen.go from the efa driver's headers.

package efa

/*
#define _LINUX_BITFIELD_H
#define BIT(n) (1U << (n))
#define GENMASK(high, low) ((2U << (high)) - (1U << (low)))
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
#include "efa_common_defs.h"
#include "efa_admin_defs.h"
#include "efa_admin_cmds_defs.h"
#include "efa_io_defs.h"
#include "efa_regs_defs.h"
*/
import "C"

type (
	address             C.struct_efa_common_mem_addr
	commandHeader       C.struct_efa_admin_aq_common_desc
	answerHeader        C.struct_efa_admin_acq_common_desc
	controlBuffer       C.struct_efa_admin_ctrl_buff_info
	event               C.struct_efa_admin_eqe
	completionEvent     C.struct_efa_admin_comp_event
	ringSizes           C.struct_efa_admin_qp_alloc_size
	createQPCommand     C.struct_efa_admin_create_qp_cmd
	createQPAnswer      C.struct_efa_admin_create_qp_resp
	modifyQPCommand     C.struct_efa_admin_modify_qp_cmd
	queryQPCommand      C.struct_efa_admin_query_qp_cmd
	queryQPAnswer       C.struct_efa_admin_query_qp_resp
	destroyQPCommand    C.struct_efa_admin_destroy_qp_cmd
	createAHCommand     C.struct_efa_admin_create_ah_cmd
	createAHAnswer      C.struct_efa_admin_create_ah_resp
	destroyAHCommand    C.struct_efa_admin_destroy_ah_cmd
	registerMRCommand   C.struct_efa_admin_reg_mr_cmd
	registerMRAnswer    C.struct_efa_admin_reg_mr_resp
	deregisterMRCommand C.struct_efa_admin_dereg_mr_cmd
	createCQCommand     C.struct_efa_admin_create_cq_cmd
	createCQAnswer      C.struct_efa_admin_create_cq_resp
	destroyCQCommand    C.struct_efa_admin_destroy_cq_cmd
	allocPDAnswer       C.struct_efa_admin_alloc_pd_resp
	deallocPDCommand    C.struct_efa_admin_dealloc_pd_cmd
	allocUARAnswer      C.struct_efa_admin_alloc_uar_resp
	deallocUARCommand   C.struct_efa_admin_dealloc_uar_cmd
	createEQCommand     C.struct_efa_admin_create_eq_cmd
	createEQAnswer      C.struct_efa_admin_create_eq_resp
	destroyEQCommand    C.struct_efa_admin_destroy_eq_cmd
	featureHeader       C.struct_efa_admin_get_set_feature_common_desc
	getFeatureCommand   C.struct_efa_admin_get_feature_cmd
	getFeatureAnswer    C.struct_efa_admin_get_feature_resp
	deviceFeature       C.struct_efa_admin_feature_device_attr_desc
	asyncEventFeature   C.struct_efa_admin_feature_aenq_desc
	networkFeature      C.struct_efa_admin_feature_network_attr_desc
	queueFeature        C.struct_efa_admin_feature_queue_attr_desc
	eqFeature           C.struct_efa_admin_event_queue_attr_desc
	registerAnswer      C.struct_efa_admin_mmio_req_read_less_resp
	requestHeader       C.struct_efa_io_tx_meta_desc
	request             C.struct_efa_io_tx_wqe
	localBuffer         C.struct_efa_io_tx_buf_desc
	remoteBuffer        C.struct_efa_io_remote_mem_addr
	rdmaBuffers         C.struct_efa_io_rdma_req
	receiveBuffer       C.struct_efa_io_rx_desc
	completionHeader    C.struct_efa_io_cdesc_common
	receiveCompletion   C.struct_efa_io_rx_cdesc
	completion          C.struct_efa_io_rx_cdesc_ex
	writeCompletion     C.struct_efa_io_rx_cdesc_rdma_write
)

const (
	adminEntrySize     = C.sizeof_struct_efa_admin_aq_entry
	eventSize          = C.sizeof_struct_efa_admin_eqe
	controlBufferSize  = C.sizeof_struct_efa_admin_ctrl_buff_info
	wqeSize            = C.sizeof_struct_efa_io_tx_wqe
	receiveSize        = C.sizeof_struct_efa_io_rx_desc
	completionSize     = C.sizeof_struct_efa_io_rx_cdesc_ex
	registerAnswerSize = C.sizeof_struct_efa_admin_mmio_req_read_less_resp

	regVersion      = C.EFA_REGS_VERSION_OFF
	regController   = C.EFA_REGS_CONTROLLER_VERSION_OFF
	regCaps         = C.EFA_REGS_CAPS_OFF
	regCommandBase  = C.EFA_REGS_AQ_BASE_LO_OFF
	regCommandCaps  = C.EFA_REGS_AQ_CAPS_OFF
	regAnswerBase   = C.EFA_REGS_ACQ_BASE_LO_OFF
	regAnswerCaps   = C.EFA_REGS_ACQ_CAPS_OFF
	regCommandCount = C.EFA_REGS_AQ_PROD_DB_OFF
	regControl      = C.EFA_REGS_DEV_CTL_OFF
	regStatus       = C.EFA_REGS_DEV_STS_OFF
	regReadRequest  = C.EFA_REGS_MMIO_REG_READ_OFF
	regReadAnswer   = C.EFA_REGS_MMIO_RESP_LO_OFF
	capsAddressBits = C.EFA_REGS_CAPS_DMA_ADDR_WIDTH_MASK
	capsResetTime   = C.EFA_REGS_CAPS_RESET_TIMEOUT_MASK
	commandDepth    = C.EFA_REGS_AQ_CAPS_AQ_DEPTH_MASK
	answerVector    = C.EFA_REGS_ACQ_CAPS_ACQ_MSIX_VECTOR_MASK
	controlReset    = C.EFA_REGS_DEV_CTL_DEV_RESET_MASK
	statusReady     = C.EFA_REGS_DEV_STS_READY_MASK
	statusResetting = C.EFA_REGS_DEV_STS_RESET_IN_PROGRESS_MASK
	readID          = C.EFA_REGS_MMIO_REG_READ_REQ_ID_MASK
	readOffset      = C.EFA_REGS_MMIO_REG_READ_REG_OFF_MASK

	ok           status = C.EFA_ADMIN_SUCCESS
	noResources  status = C.EFA_ADMIN_RESOURCE_ALLOCATION_FAILURE
	badOpcode    status = C.EFA_ADMIN_UNSUPPORTED_OPCODE
	badParameter status = C.EFA_ADMIN_ILLEGAL_PARAMETER

	createQP     = C.EFA_ADMIN_CREATE_QP
	modifyQP     = C.EFA_ADMIN_MODIFY_QP
	queryQP      = C.EFA_ADMIN_QUERY_QP
	destroyQP    = C.EFA_ADMIN_DESTROY_QP
	createAH     = C.EFA_ADMIN_CREATE_AH
	destroyAH    = C.EFA_ADMIN_DESTROY_AH
	registerMR   = C.EFA_ADMIN_REG_MR
	deregisterMR = C.EFA_ADMIN_DEREG_MR
	createCQ     = C.EFA_ADMIN_CREATE_CQ
	destroyCQ    = C.EFA_ADMIN_DESTROY_CQ
	getFeature   = C.EFA_ADMIN_GET_FEATURE
	setFeature   = C.EFA_ADMIN_SET_FEATURE
	getStats     = C.EFA_ADMIN_GET_STATS
	allocPD      = C.EFA_ADMIN_ALLOC_PD
	deallocPD    = C.EFA_ADMIN_DEALLOC_PD
	allocUAR     = C.EFA_ADMIN_ALLOC_UAR
	deallocUAR   = C.EFA_ADMIN_DEALLOC_UAR
	createEQ     = C.EFA_ADMIN_CREATE_EQ
	destroyEQ    = C.EFA_ADMIN_DESTROY_EQ

	featureDevice      = C.EFA_ADMIN_DEVICE_ATTR
	featureAsyncEvents = C.EFA_ADMIN_AENQ_CONFIG
	featureNetwork     = C.EFA_ADMIN_NETWORK_ATTR
	featureQueues      = C.EFA_ADMIN_QUEUE_ATTR
	featureHints       = C.EFA_ADMIN_HW_HINTS
	featureEQs         = C.EFA_ADMIN_EVENT_QUEUE_ATTR
	asyncEventGroups   = C.EFA_ADMIN_AENQ_GROUPS_NUM
	canRead            = C.EFA_ADMIN_FEATURE_DEVICE_ATTR_DESC_RDMA_READ_MASK
	canRetry           = C.EFA_ADMIN_FEATURE_DEVICE_ATTR_DESC_RNR_RETRY_MASK
	canWrite           = C.EFA_ADMIN_FEATURE_DEVICE_ATTR_DESC_RDMA_WRITE_MASK
	completionEvents   = C.EFA_ADMIN_CREATE_EQ_CMD_COMPLETION_EVENTS_MASK

	transportUD  = C.EFA_ADMIN_QP_TYPE_UD
	transportSRD = C.EFA_ADMIN_QP_TYPE_SRD
	stateReset   = C.EFA_ADMIN_QP_STATE_RESET
	stateRTR     = C.EFA_ADMIN_QP_STATE_RTR
	stateRTS     = C.EFA_ADMIN_QP_STATE_RTS
	stateError   = C.EFA_ADMIN_QP_STATE_ERR
	modifyState  = C.EFA_ADMIN_MODIFY_QP_CMD_QP_STATE_MASK
	modifyQKey   = C.EFA_ADMIN_MODIFY_QP_CMD_QKEY_MASK
	modifyPSN    = C.EFA_ADMIN_MODIFY_QP_CMD_SQ_PSN_MASK
	modifyRNR    = C.EFA_ADMIN_MODIFY_QP_CMD_RNR_RETRY_MASK

	cqWantsEvents = C.EFA_ADMIN_CREATE_CQ_CMD_INTERRUPT_MODE_ENABLED_MASK
	cqWantsSource = C.EFA_ADMIN_CREATE_CQ_CMD_SET_SRC_ADDR_MASK
	cqEntryWords  = C.EFA_ADMIN_CREATE_CQ_CMD_CQ_ENTRY_SIZE_WORDS_MASK
	cqHasDoorbell = C.EFA_ADMIN_CREATE_CQ_RESP_DB_VALID_MASK

	listInMemory = C.EFA_ADMIN_AQ_COMMON_DESC_CTRL_DATA_MASK
	listInPieces = C.EFA_ADMIN_AQ_COMMON_DESC_CTRL_DATA_INDIRECT_MASK
	pageShift    = C.EFA_ADMIN_REG_MR_CMD_PHYS_PAGE_SIZE_SHIFT_MASK
	localWrite   = C.EFA_ADMIN_REG_MR_CMD_LOCAL_WRITE_ENABLE_MASK
	remoteWrite  = C.EFA_ADMIN_REG_MR_CMD_REMOTE_WRITE_ENABLE_MASK
	remoteRead   = C.EFA_ADMIN_REG_MR_CMD_REMOTE_READ_ENABLE_MASK

	opSend              = C.EFA_IO_SEND
	opRead              = C.EFA_IO_RDMA_READ
	opWrite             = C.EFA_IO_RDMA_WRITE
	maxInline           = C.EFA_IO_TX_DESC_INLINE_MAX_SIZE
	maxSendBuffers      = C.EFA_IO_TX_DESC_NUM_BUFS
	maxRDMABuffers      = C.EFA_IO_TX_DESC_NUM_RDMA_BUFS
	requestOp           = C.EFA_IO_TX_META_DESC_OP_TYPE_MASK
	requestImmediate    = C.EFA_IO_TX_META_DESC_HAS_IMM_MASK
	requestInline       = C.EFA_IO_TX_META_DESC_INLINE_MSG_MASK
	requestIsHeader     = C.EFA_IO_TX_META_DESC_META_DESC_MASK
	requestFirst        = C.EFA_IO_TX_META_DESC_FIRST_MASK
	requestLast         = C.EFA_IO_TX_META_DESC_LAST_MASK
	requestSignaled     = C.EFA_IO_TX_META_DESC_COMP_REQ_MASK
	sendKey             = C.EFA_IO_TX_BUF_DESC_LKEY_MASK
	receiveKey          = C.EFA_IO_RX_DESC_LKEY_MASK
	receiveLast         = C.EFA_IO_RX_DESC_LAST_MASK
	sendQueue           = C.EFA_IO_SEND_QUEUE
	receiveQueue        = C.EFA_IO_RECV_QUEUE
	completionQueue     = C.EFA_IO_CDESC_COMMON_Q_TYPE_MASK
	completionOp        = C.EFA_IO_CDESC_COMMON_OP_TYPE_MASK
	completionImmediate = C.EFA_IO_CDESC_COMMON_HAS_IMM_MASK

	success       outcome = C.EFA_IO_COMP_STATUS_OK
	flushed       outcome = C.EFA_IO_COMP_STATUS_FLUSHED
	badOperation  outcome = C.EFA_IO_COMP_STATUS_LOCAL_ERROR_INVALID_OP_TYPE
	badAH         outcome = C.EFA_IO_COMP_STATUS_LOCAL_ERROR_INVALID_AH
	badKey        outcome = C.EFA_IO_COMP_STATUS_LOCAL_ERROR_INVALID_LKEY
	badLength     outcome = C.EFA_IO_COMP_STATUS_LOCAL_ERROR_BAD_LENGTH
	remoteAddress outcome = C.EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_ADDRESS
	remoteQP      outcome = C.EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_DEST_QPN
	notReady      outcome = C.EFA_IO_COMP_STATUS_REMOTE_ERROR_RNR
	remoteLength  outcome = C.EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_LENGTH
	remoteStatus  outcome = C.EFA_IO_COMP_STATUS_REMOTE_ERROR_BAD_STATUS
	noAnswer      outcome = C.EFA_IO_COMP_STATUS_LOCAL_ERROR_UNRESP_REMOTE
)
