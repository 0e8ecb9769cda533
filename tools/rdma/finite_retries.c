/* Mooncake asks for 7 retries. A card gives up after them, but Soft-RoCE reads 7 as "for ever", so that a
   write to a dead peer would never end. Preloaded in the guest, this asks for 6. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *asked, int mask) {
    __typeof__(&ibv_modify_qp) modify = dlvsym(RTLD_NEXT, "ibv_modify_qp", "IBVERBS_1.1");
    struct ibv_qp_attr finite = *asked;
    if (finite.retry_cnt > 6) finite.retry_cnt = 6;
    return modify(qp, &finite, mask);
}
