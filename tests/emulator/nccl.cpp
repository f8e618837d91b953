// NCCL, under torch's real process group. Each collective is a task on its stream, and each message is a file.
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "device.h"

extern "C" int cudaDeviceSynchronize();

enum Type { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2 };
enum Operation { SUM, PRODUCT, MAX, MIN, AVERAGE };
static size_t size_of(int type) { return std::vector{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}[type]; }

struct Id { char bytes[128]; };

struct Communicator {
    int size, rank;
    std::string name;  // the same on all of its ranks, and on no other communicator
    int splits = 0;
    std::map<int, long> sent = {}, received = {};  // messages so far, by peer

    std::string path_of(int from, int to, long serial) {
        std::ostringstream path;
        path << getenv("EMULATOR_MAIL") << '/' << name << '.' << from << '.' << to << '.' << serial;
        return path.str();
    }
    void send(int to, const std::string& label, const char* data, size_t bytes) {
        std::string path = path_of(rank, to, sent[to]++);
        (std::ofstream(path + ".part") << label << '\n').write(data, bytes);
        rename((path + ".part").c_str(), path.c_str());
    }
    void receive(int from, const std::string& label, char* data, size_t bytes) {
        std::string path = path_of(from, rank, received[from]++), theirs;
        for (long ms = 0; access(path.c_str(), F_OK); ms += 2, usleep(2000))
            if (ms > 900'000) fault("rank " + std::to_string(from) + " never joined " + label);
        std::ifstream file(path);
        if (getline(file, theirs); theirs != label)
            fault("the ranks disagree: " + label + " here, and " + theirs + " on rank " + std::to_string(from));
        file.read(data, bytes);
        unlink(path.c_str());
    }
};

// Within a group, all that is sent goes before anything is received.
static thread_local struct { int depth; void* stream; std::vector<Task> sends, receives; } group;

extern "C" int ncclGroupStart() { return group.depth++, 0; }
extern "C" int ncclGroupEnd() {
    if (--group.depth || group.sends.empty()) return 0;
    enqueue(group.stream, [sends = std::exchange(group.sends, {}), receives = std::exchange(group.receives, {})] {
        for (auto& task : sends) task();
        for (auto& task : receives) task();
    });
    return 0;
}

static int submit(void* stream, Task send, Task receive) {
    ncclGroupStart();
    group.stream = stream, group.sends.push_back(send), group.receives.push_back(receive);
    return ncclGroupEnd();
}

static std::string describe(const char* name, size_t count, int type, int detail = 0) {
    std::ostringstream text;
    text << name << '(' << count << " of type " << type << ", " << detail << ')';
    return text.str();
}

struct Bfloat16 {
    uint16_t bits;
    Bfloat16(float x) {
        uint32_t wide = __builtin_bit_cast(uint32_t, x);
        bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

// As on a ring, the running total is rounded to the tensor's type after each rank.
template <class T>
static void fold(char* total_bytes, const char* part_bytes, size_t count, int operation, int divisor) {
    T *total = (T*)total_bytes, *part = (T*)part_bytes;
    for (size_t i = 0; i < count; i++) {
        T a = total[i], b = part[i];
        total[i] = operation == MAX ? (a < b ? b : a) : operation == MIN ? (b < a ? b : a)
                 : operation == PRODUCT ? T(a * b) : T((a + b) / divisor);
    }
}

// Rank r is sent `count` elements from r * stride on, and combines those that all ranks have sent it.
// Given a root, only that rank is.
static int reduce(const char* name, char* in, size_t stride, char* out, size_t count, int type, int operation,
                  Communicator* c, void* stream, int root = -1) {
    static const std::map<int, decltype(&fold<float>)> folds = {
        {I8, fold<int8_t>}, {U8, fold<uint8_t>}, {I32, fold<int32_t>}, {I64, fold<int64_t>},
        {F32, fold<float>}, {F64, fold<double>}, {BF16, fold<Bfloat16>}};
    std::string label = describe(name, count, type, operation);
    if (!folds.count(type) || operation > AVERAGE) fault("not emulated: " + label);
    size_t bytes = count * size_of(type);
    return submit(stream, [=] {
        for (int r = 0; r < c->size; r++)
            if (root < 0 || r == root) c->send(r, label, in + r * stride * size_of(type), bytes);
    }, [=] {
        if (root >= 0 && c->rank != root) return;
        std::vector<char> part(bytes);
        c->receive(0, label, out, bytes);
        for (int r = 1; r < c->size; r++) {
            c->receive(r, label, part.data(), bytes);
            folds.at(type)(out, part.data(), count, operation, operation == AVERAGE && r == c->size - 1 ? c->size : 1);
        }
    });
}

// The same, but what arrives is laid end to end.
static int collect(const char* name, char* in, size_t stride, char* out, size_t count, int type, Communicator* c,
                   void* stream) {
    std::string label = describe(name, count, type);
    size_t bytes = count * size_of(type);
    return submit(stream, [=] {
        for (int r = 0; r < c->size; r++) c->send(r, label, in + r * stride * size_of(type), bytes);
    }, [=] {
        for (int r = 0; r < c->size; r++) c->receive(r, label, out + r * bytes, bytes);
    });
}

extern "C" {
int ncclGetVersion(int* version) { return *version = 22907, 0; }
int ncclGetUniqueId(Id* id) {  // torch hands it from a group's first rank to the others
    static int made;
    *id = {};
    return snprintf(id->bytes, sizeof id->bytes, "%d-%d", getpid(), made++), 0;
}
int ncclCommInitRank(Communicator** c, int size, Id id, int rank) { return *c = new Communicator{size, rank, id.bytes}, 0; }
int ncclCommInitRankConfig(Communicator** c, int size, Id id, int rank) { return ncclCommInitRank(c, size, id, rank); }

// The ranks of each colour form a communicator, in the order of their keys. Unlike a collective, this runs at once.
int ncclCommSplit(Communicator* c, int colour, int key, Communicator** part) {
    Communicator meeting{c->size, c->rank, c->name + "_" + std::to_string(c->splits++)};
    int ours[2] = {colour, key}, theirs[2], size = 0, rank = 0;
    for (int r = 0; r < c->size; r++) meeting.send(r, "split", (char*)ours, sizeof ours);
    for (int r = 0; r < c->size; r++) {
        meeting.receive(r, "split", (char*)theirs, sizeof theirs);
        size += theirs[0] == colour;
        rank += theirs[0] == colour && std::pair(theirs[1], r) < std::pair(key, c->rank);
    }
    *part = colour < 0 ? nullptr : new Communicator{size, rank, meeting.name + "c" + std::to_string(colour)};
    return 0;
}
int ncclCommFinalize() { return cudaDeviceSynchronize(); }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0, 0; }
int ncclCommCount(Communicator* c, int* size) { return *size = c->size, 0; }
int ncclCommUserRank(Communicator* c, int* rank) { return *rank = c->rank, 0; }

int ncclAllReduce(char* in, char* out, size_t count, int type, int operation, Communicator* c, void* stream) {
    return reduce("all_reduce", in, 0, out, count, type, operation, c, stream);
}
int ncclReduce(char* in, char* out, size_t count, int type, int operation, int root, Communicator* c, void* stream) {
    return reduce("reduce", in, 0, out, count, type, operation, c, stream, root);
}
int ncclReduceScatter(char* in, char* out, size_t count, int type, int operation, Communicator* c, void* stream) {
    return reduce("reduce_scatter", in, count, out, count, type, operation, c, stream);
}
int ncclAllGather(char* in, char* out, size_t count, int type, Communicator* c, void* stream) {
    return collect("all_gather", in, 0, out, count, type, c, stream);
}
int ncclAlltoAll(char* in, char* out, size_t count, int type, Communicator* c, void* stream) {
    return collect("all_to_all", in, count, out, count, type, c, stream);
}
int ncclBroadcast(char* in, char* out, size_t count, int type, int root, Communicator* c, void* stream) {
    std::string label = describe("broadcast", count, type, root);
    return submit(stream, [=] {
        for (int r = 0; r < c->size && c->rank == root; r++) c->send(r, label, in, count * size_of(type));
    }, [=] { c->receive(root, label, out, count * size_of(type)); });
}
int ncclBcast(char* data, size_t count, int type, int root, Communicator* c, void* stream) {
    return ncclBroadcast(data, data, count, type, root, c, stream);
}
int ncclSend(char* data, size_t count, int type, int to, Communicator* c, void* stream) {
    return submit(stream, [=] { c->send(to, describe("send", count, type), data, count * size_of(type)); }, [] {});
}
int ncclRecv(char* data, size_t count, int type, int from, Communicator* c, void* stream) {
    return submit(stream, [] {}, [=] { c->receive(from, describe("send", count, type), data, count * size_of(type)); });
}
}
