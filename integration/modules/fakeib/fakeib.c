// SPDX-License-Identifier: MIT
/*
 * An InfiniBand port for tests. Soft-RoCE has no subnet administrator, so the
 * kernel never makes a path query for it, and it takes no AF_IB address.
 *
 * The device is fakeib0, with GID fe80::1 and P_Key 0xffff on port 1. The
 * interface fib0 stands in for IPoIB, and drops what it is given. The only QP
 * is the kernel's own QP1. These are in /sys/module/fakeib/parameters:
 *
 *   lid, sm_lid  2 and 1. Writing either raises the port's event.
 *   pkey         A second P_Key, if given at loading. Writing raises the event.
 *   link_downed  The port's counter of that name.
 *   event        Writing raises the port's event of that number.
 *   verbs        If Y at loading, the device claims Soft-RoCE's driver ID, so
 *                that a program can open it and read its events.
 *   loopback     If N, a management datagram fails to send, so a query to the
 *                administrator ends at once. If Y, it arrives at this port,
 *                whatever its address, so a test can be the administrator.
 *   sends        How many datagrams the kernel has tried to send.
 */
#include <linux/if_arp.h>
#include <linux/kfifo.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/version.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_pma.h>
#include <rdma/ib_verbs.h>

/* The core allocates these, and wants each wrapped in a driver's struct. */
struct fake_device { struct ib_device ib; };
struct fake_context { struct ib_ucontext ib; };
struct fake_pd { struct ib_pd ib; };
struct fake_cq { struct ib_cq ib; };
struct fake_qp { struct ib_qp ib; };
struct fake_ah { struct ib_ah ib; u32 dlid; };

struct fake_receive {
	struct ib_cqe *cqe;
	u8 *buffer;
	u32 length;
};

/* An IPoIB address is a QP number and then a GID. */
#define GID_OFFSET 4
static const u8 link_address[20] = { 0, 0, 0, 0x48, 0xfe, 0x80, [19] = 1 };

static struct fake_device *device;
static struct net_device *netdev;
static bool registered; /* under the lock of the module's parameters */

/* QP1 and its one CQ. The sizes are above what the kernel asks for. */
static DEFINE_SPINLOCK(queue_lock);
static DEFINE_KFIFO(receives, struct fake_receive, 1024);
static DEFINE_KFIFO(completions, struct ib_wc, 2048);

static ushort lid = 2, sm_lid = 1, pkey, event_number, link_downed;
static int pkey_count;
static bool loopback, verbs;
static uint sends;

static enum ib_event_type event_for(const ushort *param)
{
	if (param == &lid)
		return IB_EVENT_LID_CHANGE;
	if (param == &sm_lid)
		return IB_EVENT_SM_CHANGE;
	return param == &pkey ? IB_EVENT_PKEY_CHANGE : event_number;
}

static int set_and_raise(const char *value, const struct kernel_param *param)
{
	struct ib_event event = { .element.port_num = 1 };
	int err = param_set_ushort(value, param);

	if (!err && registered) {
		event.device = &device->ib;
		event.event = event_for(param->arg);
		ib_dispatch_event(&event);
	}
	return err;
}

static const struct kernel_param_ops raising = { .set = set_and_raise, .get = param_get_ushort };
module_param_cb(lid, &raising, &lid, 0644);
module_param_cb(sm_lid, &raising, &sm_lid, 0644);
module_param_cb(pkey, &raising, &pkey, 0644);
module_param_cb(event, &raising, &event_number, 0644);
module_param(link_downed, ushort, 0644);
module_param(verbs, bool, 0444);
module_param(loopback, bool, 0644);
module_param(sends, uint, 0444);

static int fake_query_device(struct ib_device *dev, struct ib_device_attr *attr, struct ib_udata *udata)
{
	attr->kernel_cap_flags = IBK_LOCAL_DMA_LKEY;
	attr->max_pkeys = pkey_count;
	return 0;
}

static int fake_query_port(struct ib_device *dev, u32 port, struct ib_port_attr *attr)
{
	attr->state = IB_PORT_ACTIVE;
	attr->phys_state = IB_PORT_PHYS_STATE_LINK_UP;
	attr->lid = lid;
	attr->sm_lid = sm_lid;
	attr->gid_tbl_len = 1;
	attr->pkey_tbl_len = pkey_count;
	attr->max_mtu = attr->active_mtu = IB_MTU_2048;
	attr->active_width = IB_WIDTH_4X;
	attr->active_speed = IB_SPEED_SDR;
	return 0;
}

static int fake_port_immutable(struct ib_device *dev, u32 port, struct ib_port_immutable *fixed)
{
	fixed->core_cap_flags = RDMA_CORE_PORT_IBA_IB & ~RDMA_CORE_CAP_IB_SMI; /* no QP0 */
	fixed->gid_tbl_len = 1;
	fixed->pkey_tbl_len = pkey_count;
	fixed->max_mad_size = IB_MGMT_MAD_SIZE;
	return 0;
}

static int fake_query_gid(struct ib_device *dev, u32 port, int index, union ib_gid *gid)
{
	memcpy(gid, link_address + GID_OFFSET, sizeof(*gid));
	return 0;
}

static int fake_query_pkey(struct ib_device *dev, u32 port, u16 index, u16 *value)
{
	*value = index ? pkey : IB_DEFAULT_PKEY_FULL;
	return 0;
}

/* Answers sysfs, which has no completion to show. Datagrams pass on to their agents. */
static int fake_process_mad(struct ib_device *dev, int flags, u32 port, const struct ib_wc *wc,
			    const struct ib_grh *grh, const struct ib_mad *in, struct ib_mad *out,
			    size_t *out_size, u16 *out_pkey_index)
{
	struct ib_pma_portcounters *counters = (void *)((struct ib_pma_mad *)out)->data;

	if (wc || in->mad_hdr.attr_id != IB_PMA_PORT_COUNTERS)
		return IB_MAD_RESULT_SUCCESS;
	counters->link_downed_counter = link_downed;
	return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_REPLY;
}

static int fake_create_qp(struct ib_qp *qp, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	qp->qp_num = 1;
	return attr->qp_type == IB_QPT_GSI ? 0 : -EOPNOTSUPP;
}

static int fake_create_ah(struct ib_ah *ah, struct rdma_ah_init_attr *attr, struct ib_udata *udata)
{
	container_of(ah, struct fake_ah, ib)->dlid = rdma_ah_get_dlid(attr->ah_attr);
	return 0;
}

/* The kernel makes no query unless the manager's handle reads back with a LID. */
static int fake_query_ah(struct ib_ah *ah, struct rdma_ah_attr *attr)
{
	attr->type = ah->type;
	rdma_ah_set_dlid(attr, container_of(ah, struct fake_ah, ib)->dlid);
	return 0;
}

/* The device has no DMA, so an address is one of the kernel's own. */
static int fake_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	for (; wr; wr = wr->next) {
		struct fake_receive receive = {
			wr->wr_cqe, (u8 *)(uintptr_t)wr->sg_list->addr, wr->sg_list->length,
		};

		if (!kfifo_in_spinlocked(&receives, &receive, 1, &queue_lock)) {
			*bad = wr;
			return -ENOMEM;
		}
	}
	return 0;
}

/* Like any datagram, it is dropped if no receive is waiting. */
static void deliver(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	struct ib_wc wc = {
		.qp = qp, .opcode = IB_WC_RECV, .byte_len = sizeof(struct ib_grh),
		.src_qp = 1, .slid = lid, .port_num = 1,
	};
	struct fake_receive receive;
	int i;

	if (!kfifo_get(&receives, &receive))
		return;
	for (i = 0; i < wr->num_sge; i++) {
		u32 length = min(wr->sg_list[i].length, receive.length - wc.byte_len);

		memcpy(receive.buffer + wc.byte_len, (u8 *)(uintptr_t)wr->sg_list[i].addr, length);
		wc.byte_len += length;
	}
	wc.wr_cqe = receive.cqe;
	kfifo_put(&completions, wc);
}

static int fake_post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	unsigned long flags;

	spin_lock_irqsave(&queue_lock, flags);
	for (; wr; wr = wr->next) {
		struct ib_wc wc = { .wr_cqe = wr->wr_cqe, .qp = qp, .opcode = IB_WC_SEND };

		sends++;
		if (!loopback || kfifo_avail(&completions) < 2)
			break;
		kfifo_put(&completions, wc);
		deliver(qp, wr);
	}
	spin_unlock_irqrestore(&queue_lock, flags);
	qp->send_cq->comp_handler(qp->send_cq, qp->send_cq->cq_context);
	*bad = wr;
	return wr ? -ENETDOWN : 0;
}

static int fake_poll_cq(struct ib_cq *cq, int count, struct ib_wc *wc)
{
	return kfifo_out_spinlocked(&completions, wc, count, &queue_lock);
}

/* The core insists on the rest, and they have nothing to do. */

#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 11, 0)
typedef struct uverbs_attr_bundle cq_caller;
#else
typedef struct ib_udata cq_caller;
#endif

static int fake_create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr, cq_caller *caller) { return 0; }
static int fake_destroy_cq(struct ib_cq *cq, struct ib_udata *udata) { return 0; }
static int fake_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags) { return 0; }
static int fake_modify_port(struct ib_device *dev, u32 port, int mask, struct ib_port_modify *change) { return 0; }
static int fake_alloc_context(struct ib_ucontext *context, struct ib_udata *udata) { return 0; }
static void fake_free_context(struct ib_ucontext *context) { }
static int fake_pd(struct ib_pd *pd, struct ib_udata *udata) { return 0; }
static int fake_modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata) { return 0; }
static int fake_destroy_qp(struct ib_qp *qp, struct ib_udata *udata) { return 0; }
static int fake_destroy_ah(struct ib_ah *ah, u32 flags) { return 0; }
static int fake_dereg_mr(struct ib_mr *mr, struct ib_udata *udata) { return 0; }
static struct ib_mr *fake_dma_mr(struct ib_pd *pd, int access) { return ERR_PTR(-EOPNOTSUPP); }

static struct ib_mr *fake_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access, struct ib_udata *udata)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static const struct ib_device_ops device_ops = {
	.owner = THIS_MODULE,
	.driver_id = RDMA_DRIVER_UNKNOWN,

	.alloc_pd = fake_pd,
	.create_ah = fake_create_ah,
	.create_cq = fake_create_cq,
	.create_qp = fake_create_qp,
	.dealloc_pd = fake_pd,
	.dereg_mr = fake_dereg_mr,
	.destroy_ah = fake_destroy_ah,
	.destroy_cq = fake_destroy_cq,
	.destroy_qp = fake_destroy_qp,
	.get_dma_mr = fake_dma_mr,
	.get_port_immutable = fake_port_immutable,
	.modify_port = fake_modify_port,
	.modify_qp = fake_modify_qp,
	.poll_cq = fake_poll_cq,
	.post_recv = fake_post_recv,
	.post_send = fake_post_send,
	.process_mad = fake_process_mad,
	.query_ah = fake_query_ah,
	.query_device = fake_query_device,
	.query_gid = fake_query_gid,
	.query_pkey = fake_query_pkey,
	.query_port = fake_query_port,
	.reg_user_mr = fake_user_mr,
	.req_notify_cq = fake_notify_cq,

	INIT_RDMA_OBJ_SIZE(ib_ah, fake_ah, ib),
	INIT_RDMA_OBJ_SIZE(ib_cq, fake_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_pd, fake_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, fake_qp, ib),
};

static const struct ib_device_ops verbs_ops = {
	.driver_id = RDMA_DRIVER_RXE,
	.uverbs_abi_ver = 2,

	.alloc_ucontext = fake_alloc_context,
	.dealloc_ucontext = fake_free_context,

	INIT_RDMA_OBJ_SIZE(ib_ucontext, fake_context, ib),
};

static netdev_tx_t fake_transmit(struct sk_buff *skb, struct net_device *dev)
{
	dev_kfree_skb(skb);
	return NETDEV_TX_OK;
}

static const struct net_device_ops netdev_ops = { .ndo_start_xmit = fake_transmit };

static void setup_netdev(struct net_device *dev)
{
	dev->netdev_ops = &netdev_ops;
	dev->needs_free_netdev = true;
	dev->type = ARPHRD_INFINIBAND;
	dev->mtu = 2044;
	dev->flags = IFF_NOARP;
	dev->priv_flags |= IFF_NO_QUEUE;
	dev->addr_len = sizeof(link_address);
	dev_addr_set(dev, link_address);
	dev->broadcast[8] = dev->broadcast[9] = 0xff; /* where IPoIB keeps its P_Key */
}

static void set_registered(bool value)
{
	kernel_param_lock(THIS_MODULE);
	registered = value;
	kernel_param_unlock(THIS_MODULE);
}

static int __init fake_init(void)
{
	int err;

	device = ib_alloc_device(fake_device, ib);
	if (!device)
		return -ENOMEM;
	device->ib.node_type = RDMA_NODE_IB_CA;
	device->ib.node_guid = cpu_to_be64(1);
	device->ib.phys_port_cnt = 1;
	device->ib.num_comp_vectors = 1;
	ib_set_device_ops(&device->ib, &device_ops);
	if (verbs)
		ib_set_device_ops(&device->ib, &verbs_ops);
	pkey_count = pkey ? 2 : 1;
	err = ib_register_device(&device->ib, "fakeib%d", NULL);
	if (err)
		goto free_device;

	err = -ENOMEM;
	netdev = alloc_netdev(0, "fib%d", NET_NAME_ENUM, setup_netdev);
	if (!netdev)
		goto unregister_device;
	err = register_netdev(netdev);
	if (!err) {
		set_registered(true);
		return 0;
	}

	free_netdev(netdev);
unregister_device:
	ib_unregister_device(&device->ib);
free_device:
	ib_dealloc_device(&device->ib);
	return err;
}

static void __exit fake_exit(void)
{
	set_registered(false);
	unregister_netdev(netdev);
	ib_unregister_device(&device->ib);
	ib_dealloc_device(&device->ib);
}

module_init(fake_init);
module_exit(fake_exit);
MODULE_DESCRIPTION("An InfiniBand port for tests");
MODULE_LICENSE("Dual MIT/GPL");
