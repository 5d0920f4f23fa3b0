// CUDA graphs. A graph is a list of nodes, and a launch counts their work. Graphs are never freed.
#include <cuda.h>
#include <stdlib.h>

#include "mock_cuda.h"

struct CUgraphNode_st {
  CUgraphNodeType type;
  Work work;          // Of a kernel, a copy, a fill or a conditional.
  CUgraph body;       // Of a child graph or a conditional.
  CUgraphNode after;  // The first dependency of a conditional.
  CUgraphNode next;
};

struct CUgraph_st {
  CUgraphNode first;
  size_t size;
};

static __thread CUgraph capturing;  // XLA captures on the thread that began the capture, whichever streams it uses.

static CUgraphNode add_node(CUgraph graph, CUgraphNodeType type, Work work, CUgraph body) {
  CUgraphNode node = malloc(sizeof *node);
  *node = (struct CUgraphNode_st){type, work, body, .next = graph->first};
  graph->size++;
  return graph->first = node;
}

void submit_work(Work work) {
  if (capturing) add_node(capturing, CU_GRAPH_NODE_TYPE_KERNEL, work, NULL);
  else count_work(work);
}

static size_t count_nodes(CUgraph graph) {
  size_t total = 0;
  for (CUgraphNode node = graph->first; node; node = node->next) total += node->body ? count_nodes(node->body) : 1;
  return total;
}

// XLA gives each branch a conditional node, all after the kernel that chooses one. The one with the most nodes runs.
static CUgraphNode choose_branch(CUgraph graph, CUgraphNode branch) {
  CUgraphNode best = NULL;
  for (CUgraphNode node = graph->first; node; node = node->next)
    if (node->work.kind == CONDITIONAL && node->after == branch->after)
      if (!best || count_nodes(node->body) > count_nodes(best->body)) best = node;
  return best;
}

static void run_graph(CUgraph graph) {
  for (CUgraphNode node = graph->first; node; node = node->next) {
    if (node->work.kind == CONDITIONAL && node != choose_branch(graph, node)) continue;
    if (node->type != CU_GRAPH_NODE_TYPE_GRAPH && node->type != CU_GRAPH_NODE_TYPE_EMPTY) submit_work(node->work);
    if (node->body) run_graph(node->body);  // A loop's body counts once.
  }
}

static void list_nodes(CUgraph graph, CUgraphNode *out, size_t *size) {
  size_t n = 0;
  for (CUgraphNode node = graph->first; node && (!out || n < *size); node = node->next, n++)
    if (out) out[n] = node;
  *size = n;
}

#define NODE CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t n
#define ADD(type, body, ...) *out = add_node(graph, CU_GRAPH_NODE_TYPE_##type, __VA_ARGS__, body)

OK(CUresult cuGraphCreate(CUgraph *out, unsigned flags), *out = calloc(1, sizeof **out))
OK(CUresult cuGraphAddEmptyNode(NODE), ADD(EMPTY, NULL, (Work){}))
OK(CUresult cuGraphAddChildGraphNode(NODE, CUgraph child), ADD(GRAPH, child, (Work){}))
OK(CUresult cuGraphAddKernelNode(NODE, const CUDA_KERNEL_NODE_PARAMS *p), ADD(KERNEL, NULL, (Work){KERNEL, (char *)p->func}))
OK(CUresult cuGraphAddMemsetNode(NODE, const CUDA_MEMSET_NODE_PARAMS *p, CUcontext c),
   ADD(MEMSET, NULL, (Work){MEMSET, NULL, p->width * p->elementSize}))
OK(CUresult cuGraphAddMemcpyNode(NODE, const CUDA_MEMCPY3D *p, CUcontext c),
   ADD(MEMCPY, NULL, classify_copy((void *)p->dstDevice, (void *)p->srcDevice, p->WidthInBytes)))

CUresult cuGraphAddNode(NODE, CUgraphNodeParams *p) {
  if (p->type == CU_GRAPH_NODE_TYPE_GRAPH) return cuGraphAddChildGraphNode(out, graph, after, n, p->graph.graph);
  if (p->type == CU_GRAPH_NODE_TYPE_KERNEL) return ADD(KERNEL, NULL, (Work){KERNEL, (char *)p->kernel.func}), 0;
  if (p->type != CU_GRAPH_NODE_TYPE_CONDITIONAL || p->conditional.size != 1) return CUDA_ERROR_NOT_SUPPORTED;
  ADD(CONDITIONAL, NULL, (Work){p->conditional.type == CU_GRAPH_COND_TYPE_WHILE ? LOOP : CONDITIONAL});
  cuGraphCreate(&(*out)->body, 0);
  (*out)->after = n ? after[0] : *out;
  p->conditional.phGraph_out = &(*out)->body;
  return 0;
}

CUresult cuGraphAddNode_v2(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges,
                           size_t n, CUgraphNodeParams *p) {
  return cuGraphAddNode(out, graph, after, n, p);
}

OK(CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle *out, CUgraph g, CUcontext c, unsigned v, unsigned f),
   *out = 1)
OK(CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *out, size_t *size), list_nodes(graph, out, size))
OK(CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *out, size_t *size), list_nodes(graph, out, size))
OK(CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *out), *out = node->type)
OK(CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph *out), *out = node->body)
OK(CUresult cuGraphInstantiate(CUgraphExec *out, CUgraph graph, unsigned long long flags), *out = (CUgraphExec)graph)
OK(CUresult cuGraphLaunch(CUgraphExec graph, CUstream s), submit_work((Work){GRAPH}); run_graph((CUgraph)graph))

OK(CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode mode), cuGraphCreate(&capturing, 0))
OK(CUresult cuStreamBeginCaptureToGraph(CUstream s, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges,
                                        size_t n, CUstreamCaptureMode mode),
   capturing = graph)
OK(CUresult cuStreamEndCapture(CUstream s, CUgraph *out), *out = capturing; capturing = NULL)
OK(CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *out), *out = capturing != NULL)
