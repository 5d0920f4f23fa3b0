// The calls of cuBLAS, cuDNN, NVML and NCCL whose results TensorFlow reads. The rest come from build.py.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>
#include <nccl.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mock_cuda.h"

// ---- cuBLAS

OK(cublasStatus_t cublasCreate(cublasHandle_t *out), *out = malloc(1))
OK(cublasStatus_t cublasGetVersion(cublasHandle_t h, int *out), *out = CUBLAS_VERSION)
OK(cublasStatus_t cublasGetProperty(libraryPropertyType which, int *out),
   *out = (int[]){CUBLAS_VER_MAJOR, CUBLAS_VER_MINOR, CUBLAS_VER_PATCH}[which])
OK(cublasStatus_t cublasGetStream(cublasHandle_t h, cudaStream_t *out), *out = NULL)
OK(cublasStatus_t cublasGetMathMode(cublasHandle_t h, cublasMath_t *out), *out = CUBLAS_DEFAULT_MATH)
OK(cublasStatus_t cublasGetPointerMode(cublasHandle_t h, cublasPointerMode_t *out), *out = CUBLAS_POINTER_MODE_HOST)

// A cuBLASLt descriptor keeps the types that it was made with, by attribute. Its other attributes read as zero.
static void *create_descriptor(int first, int second) {
  int *types = malloc(2 * sizeof *types);
  types[0] = first, types[1] = second;
  return types;
}

static void read_descriptor(void *types, int which, void *out, size_t size, size_t *written) {
  memset(out, 0, size);
  if (which < 2) memcpy(out, (int *)types + which, sizeof(int));
  if (written) *written = size;
}

OK(cublasStatus_t cublasLtCreate(cublasLtHandle_t *out), *out = malloc(1))
OK(cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *out, cublasComputeType_t compute, cudaDataType_t scale),
   *out = create_descriptor(compute, scale))
OK(cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *out, cudaDataType type, uint64_t rows,
                                             uint64_t columns, int64_t stride),
   *out = create_descriptor(type, 0))
OK(cublasStatus_t cublasLtMatmulDescGetAttribute(cublasLtMatmulDesc_t d, cublasLtMatmulDescAttributes_t which, void *out,
                                                 size_t size, size_t *written),
   read_descriptor(d, which, out, size, written))
OK(cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t d, cublasLtMatrixLayoutAttribute_t which,
                                                   void *out, size_t size, size_t *written),
   read_descriptor(d, which, out, size, written))
OK(cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *out), *out = (void *)1)
OK(cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t h, cublasLtMatmulDesc_t op, cublasLtMatrixLayout_t a,
                                                 cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                                 cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t p, int most,
                                                 cublasLtMatmulHeuristicResult_t out[], int *found),
   memset(out, 0, sizeof *out); *found = 1)

// ---- cuDNN. Every operation has one engine, which has no knobs and needs no workspace.

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
OK(cudnnStatus_t cudnnCreate(cudnnHandle_t *out), *out = malloc(1))
OK(cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *out),
   *out = (int[]){CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}[which])
OK(cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *out),
   *out = malloc(1))
OK(cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor), free(descriptor))

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor, cudnnBackendAttributeName_t which,
                                       cudnnBackendAttributeType_t type, int64_t most, int64_t *found, void *out) {
  int are_knobs = which == CUDNN_ATTR_ENGINE_KNOB_INFO || which == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
  if (found) *found = type == CUDNN_TYPE_INT64 || (type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !are_knobs);
  if (type == CUDNN_TYPE_INT64 && out && most) *(int64_t *)out = which == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return 0;
}

// Recurrent layers. Keras packs their weights itself, so the layout that TensorFlow asks for can be empty.

OK(cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *out), *out = (void *)1)
OK(cudnnStatus_t cudnnCreateRNNDataDescriptor(cudnnRNNDataDescriptor_t *out), *out = (void *)1)
OK(cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t h, size_t *out), *out = 0)
OK(cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t h, cudnnRNNDescriptor_t rnn, size_t *out), *out = 0)
OK(cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t h, cudnnRNNDescriptor_t rnn, int32_t layer, size_t size,
                                         const void *weights, int32_t index, cudnnTensorDescriptor_t matrix,
                                         void **matrix_address, cudnnTensorDescriptor_t bias, void **bias_address),
   *matrix_address = *bias_address = NULL)
OK(cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t d, int capacity, cudnnDataType_t *type, int *rank,
                                            int sizes[], int strides[]),
   *type = CUDNN_DATA_FLOAT; *rank = capacity; while (capacity--) sizes[capacity] = strides[capacity] = 1)
// TensorFlow requires a reserve space that is not empty.
OK(cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t h, cudnnRNNDescriptor_t rnn, cudnnForwardMode_t mode,
                                           cudnnRNNDataDescriptor_t input, size_t *workspace, size_t *reserve),
   *workspace = 0; if (reserve) *reserve = 256)

// ---- NVML: PCIe 5 x16, and no NVLink.

OK(nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size), snprintf(out, size, "575.57.08"))
OK(nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t d, unsigned *out), *out = 5)
OK(nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t d, unsigned *out), *out = 16)
OK(nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t d, int n, nvmlFieldValue_t *out),
   while (n--) out[n] = (nvmlFieldValue_t){out[n].fieldId, .valueType = NVML_VALUE_TYPE_UNSIGNED_INT})

// ---- NCCL. No rank waits for another.

struct ncclComm {
  int ranks, rank;
};

static ncclComm_t create_communicator(int ranks, int rank) {
  ncclComm_t comm = malloc(sizeof *comm);
  *comm = (struct ncclComm){ranks, rank};
  return comm;
}

// Each rank gets back what it gave, as many times over as the result has parts.
static void run_collective(const char *name, const void *from, char *to, size_t n, ncclDataType_t type, int parts) {
  // 9 is ncclBfloat16, which old headers hide from C.
  static const int WIDTHS[16] = {[ncclFloat16] = 2, [9] = 2,         [ncclInt32] = 4,  [ncclUint32] = 4,
                                 [ncclFloat32] = 4, [ncclInt64] = 8, [ncclUint64] = 8, [ncclFloat64] = 8};
  size_t bytes = n * (WIDTHS[type] ?: 1);
  if (from && to && bytes <= MAX_MOVED_BYTES)
    while (parts--) memmove(to + parts * bytes, from, bytes);
  submit_work((Work){COLLECTIVE, name, bytes});
}

const char *ncclGetLastError(ncclComm_t comm) { return ""; }
OK(ncclResult_t ncclGetVersion(int *out), *out = NCCL_VERSION_CODE)
OK(ncclResult_t ncclGetUniqueId(ncclUniqueId *out), static long made; *out = (ncclUniqueId){};
   memcpy(out, &(long){__sync_add_and_fetch(&made, 1)}, sizeof made))
OK(ncclResult_t ncclCommInitAll(ncclComm_t *out, int ranks, const int *devices),
   for (int rank = 0; rank < ranks; rank++) out[rank] = create_communicator(ranks, rank))
OK(ncclResult_t ncclCommInitRank(ncclComm_t *out, int ranks, ncclUniqueId id, int rank), *out = create_communicator(ranks, rank))
OK(ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int ranks, ncclUniqueId id, int rank, ncclConfig_t *c),
   *out = create_communicator(ranks, rank))
OK(ncclResult_t ncclCommInitRankScalable(ncclComm_t *out, int ranks, int rank, int n, ncclUniqueId *ids, ncclConfig_t *c),
   *out = create_communicator(ranks, rank))
OK(ncclResult_t ncclCommCount(const ncclComm_t comm, int *out), *out = comm->ranks)
OK(ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *out), *out = comm->rank)
OK(ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *out), *out = ncclSuccess)

#define CALL(name, parts, ...)                                                                               \
  OK(ncclResult_t name(const void *from, void *to, size_t n, ncclDataType_t type, ##__VA_ARGS__, ncclComm_t comm, \
                       cudaStream_t s),                                                                      \
     run_collective(#name, from, to, n, type, parts))
CALL(ncclAllReduce, 1, ncclRedOp_t op)
CALL(ncclReduce, 1, ncclRedOp_t op, int root)
CALL(ncclReduceScatter, 1, ncclRedOp_t op)
CALL(ncclBroadcast, 1, int root)
CALL(ncclAllGather, comm->ranks)
