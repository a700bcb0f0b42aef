package up

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/internal/node/agent"
)

// socketPath is where berth up takes requests to reload, and tells of its workloads. A reload
// runs programs as Berth's user, so it is a socket of that user's and no route of the API.
func socketPath() string { return filepath.Join(agent.RunDir(), "up.sock") }

func newTransport() *http.Transport {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socketPath())
	}
	return &http.Transport{DialContext: dial, DisableKeepAlives: true, ExpectContinueTimeout: math.MaxInt64}
}

// confirmWithin is how long a caller that stands still can hold up other reloads.
const confirmWithin = 10 * time.Second

// ReloadOptions say how to reload.
type ReloadOptions struct {
	DryRun bool
	// Wait, unless it is zero, is how long the agent then has to confirm the change.
	Wait time.Duration
}

type reloadRequest struct {
	ReloadOptions
	// confirm returns an error unless the caller still waits. It reads the request's
	// body, which the caller sends only when asked, under Expect: 100-continue.
	confirm func() error
	reply   chan<- Reloaded
}

// consent is the body of a request. Either it is read, or the caller gives up first.
type consent struct {
	text   io.Reader
	decide sync.Once
	given  bool
}

func (c *consent) Read(p []byte) (int, error) {
	c.decide.Do(func() { c.given = true })
	if !c.given {
		return 0, errors.New("the caller has given up")
	}
	return c.text.Read(p)
}

// withdraw reports whether that came in time.
func (c *consent) withdraw() bool {
	c.decide.Do(func() {})
	return !c.given
}

// Reload has the berth up of this user read its file again, and waits until it is
// done. If ctx ends before the reload has begun, it is not made later.
func Reload(ctx context.Context, opts ReloadOptions) (Reloaded, error) {
	const yes = "yes"
	body := &consent{text: strings.NewReader(yes)}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, fmt.Sprintf("http://up/reload?dryRun=%t&wait=%dns", opts.DryRun, opts.Wait), body)
	if err != nil {
		return Reloaded{}, err
	}
	req.ContentLength = int64(len(yes))
	req.Header.Set("Expect", "100-continue")
	var done Reloaded
	resp, err := newTransport().RoundTrip(req)
	if err == nil {
		defer func() { _ = resp.Body.Close() }()
		err = json.NewDecoder(resp.Body).Decode(&done)
	}
	failed, _ := errors.AsType[*net.OpError](err)
	switch {
	case err == nil:
		return done, nil
	case ctx.Err() != nil && body.withdraw():
		return Reloaded{}, fmt.Errorf("%w; berth up had not begun the reload and will not, so nothing was changed", context.Cause(ctx))
	case ctx.Err() != nil:
		return Reloaded{}, fmt.Errorf("%w; berth up had begun the reload, and it goes on; see its log", context.Cause(ctx))
	case failed != nil && failed.Op == "dial":
		return Reloaded{}, fmt.Errorf("no berth up answers at %s: %w; start it, or run this as its user and with its BERTH_RUN_DIR", socketPath(), failed.Err)
	}
	return Reloaded{}, fmt.Errorf("berth up went away during the reload: %w; see its log", err)
}

// serveSocket passes on requests to reload, and answers with describe, until stop
// is called. The host runs also if it cannot listen.
func serveSocket(log *slog.Logger, describe func() workloads) (requests <-chan reloadRequest, stop func()) {
	listener, err := listen(socketPath())
	if err != nil {
		log.Warn("berth reload and berth doctor will not reach this berth up; give it and them another BERTH_RUN_DIR", "error", err)
		return nil, func() {}
	}
	queue := make(chan reloadRequest)
	routes := http.NewServeMux()
	routes.HandleFunc("GET /workloads", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(describe()) // the caller has gone
	})
	routes.HandleFunc("POST /reload", func(w http.ResponseWriter, r *http.Request) {
		reply := make(chan Reloaded, 1)
		confirm := func() error {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(confirmWithin)) // if it is closed, the read says so
			_, err := io.Copy(io.Discard, r.Body)
			return err
		}
		opts := ReloadOptions{DryRun: r.URL.Query().Get("dryRun") == "true"}
		opts.Wait, _ = time.ParseDuration(r.URL.Query().Get("wait")) // Reload has written it
		select {
		case queue <- reloadRequest{ReloadOptions: opts, confirm: confirm, reply: reply}:
			_ = json.NewEncoder(w).Encode(<-reply) // the log has it too
		case <-r.Context().Done():
		}
	})
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // it ends with Close
	return queue, func() { _ = server.Close() }
}

// listen takes the place of a socket that a killed process has left.
func listen(path string) (net.Listener, error) {
	if conn, err := net.Dial("unix", path); err == nil {
		_ = conn.Close()
		return nil, fmt.Errorf("another berth up listens at %s", path)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	_ = os.Remove(path) // if it stays, Listen says so
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}
