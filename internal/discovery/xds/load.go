package xds

import (
	"strconv"

	"google.golang.org/grpc/metadata"
)

// AskLoadHeader turns a stream into a question. The server checks its token and
// first request as usual, answers with its [Load], and ends it.
const AskLoadHeader = "berth-ask-load"

// The response headers that hold a [Load].
const (
	streamsHeader = "berth-streams"
	fullHeader    = "berth-full"
)

// Load is how busy a server is. It is in the response header of every stream.
type Load struct {
	Streams int
	// Full says that the server takes no further stream.
	Full bool
}

func (s *Server) load() metadata.MD {
	s.mu.Lock()
	defer s.mu.Unlock()
	return metadata.Pairs(streamsHeader, strconv.Itoa(len(s.streams)), fullHeader, strconv.FormatBool(s.refusal() != nil))
}

// TakeLoad removes the load from a response header, and reports whether it had one.
func TakeLoad(header metadata.MD) (Load, bool) {
	streams, full := header.Get(streamsHeader), header.Get(fullHeader)
	header.Delete(streamsHeader)
	header.Delete(fullHeader)
	if len(streams) != 1 || len(full) != 1 {
		return Load{}, false
	}
	n, err := strconv.ParseUint(streams[0], 10, 31)
	return Load{Streams: int(n), Full: full[0] == "true"}, err == nil
}
