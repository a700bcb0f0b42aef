package server

import (
	"io"
	"net/http"
	"reflect"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/berth/berth/api"
)

const watchContentType = "application/x-ndjson"

// watchWriteTimeout drops a watcher that has stopped reading altogether.
const watchWriteTimeout = 30 * time.Second

func (s *Server) watchRoute() route {
	return route{
		method: http.MethodGet, path: "/v1/watch", summary: "Get a snapshot, then changes, one JSON event to a line",
		roles: everyone(), longLived: true, contentType: watchContentType, out: reflect.TypeFor[api.Event](),
		query:  []param{{"node", "Leave out other nodes and their claims."}, {"claims", "With false, leave out all claims."}, {"access", "With true, add grants, bans, named sources and the server's time."}},
		handle: s.watch,
	}
}

func (s *Server) watch(c *call) error {
	claims, err := c.flag("claims", true)
	if err != nil {
		return err
	}
	filter := api.WatchFilter{Node: c.param("node"), NoClaims: !claims}
	filter.Access, err = c.flag("access", false)
	if err != nil {
		return err
	}
	if filter.Access && c.caller.Role == api.RoleWorkload {
		return api.Errorf(api.CodeForbidden, "token %q has role workload, which may not read grants and bans", c.caller.Name).At("access")
	}
	if err := c.narrowToNode(&filter.Node); err != nil {
		return err
	}
	control, out := http.NewResponseController(c.w), s.eventWriter(c)
	started := false
	err = s.registry.Watch(c.r.Context(), c.caller, filter, func(events ...api.Event) error {
		// A watch must not outlive its token.
		if token, err := s.callerOf(c.r); err != nil {
			return err
		} else if token.Name != c.caller.Name || token.Role != c.caller.Role || !token.Created.Equal(c.caller.Created) {
			return api.Errorf(api.CodeUnauthenticated, "the token has been revoked or replaced, or has another role")
		}
		if !started {
			started = true
			c.w.Header().Set("Content-Type", watchContentType)
			c.w.Header().Set("Cache-Control", "no-store")
			c.w.Header().Set("X-Accel-Buffering", "no") // nginx would hold events back until its buffer is full
		}
		for i := 0; filter.Access && i < len(events); i++ {
			events[i].Time = time.Now().UTC()
		}
		_ = control.SetWriteDeadline(time.Now().Add(watchWriteTimeout)) // a writer without deadlines cannot be given one
		if err := out.send(events); err != nil {
			return err
		}
		return control.Flush()
	})
	if started {
		return nil // the end of the stream is the message
	}
	return err
}

// eventWriter encodes a watch's events. The watches of one workload token take
// turns at encoding, so that together they keep to its share of the server.
type eventWriter struct {
	to    io.Writer
	lines *jsontext.Encoder
	turn  sync.Locker
}

func (s *Server) eventWriter(c *call) *eventWriter {
	w := &eventWriter{to: c.w, turn: &sync.Mutex{}}
	if c.caller.Role == api.RoleWorkload {
		w.turn = &s.tenant(c.caller.Name).encoding
	}
	w.lines = jsontext.NewEncoder(w, replyOptions())
	return w
}

func (w *eventWriter) send(events []api.Event) error {
	w.turn.Lock()
	defer w.turn.Unlock()
	for i := range events {
		if err := json.MarshalEncode(w.lines, &events[i]); err != nil {
			return err
		}
	}
	return nil
}

// Write is for the encoder. It gives up the turn while it waits for the network.
func (w *eventWriter) Write(data []byte) (int, error) {
	w.turn.Unlock()
	defer w.turn.Lock()
	return w.to.Write(data)
}
