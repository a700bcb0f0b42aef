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
	"net/url"
	"os"
	"path/filepath"
	"strconv"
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
	// Upgrade runs the program that is now installed in place of the running one, and leaves the file aside.
	Upgrade bool
	// AddArgs are appended to the arguments of the new program. They imply Upgrade.
	AddArgs []string
}

// ErrNotRunning is in the error of [Reload] if no berth up answers.
var ErrNotRunning = errors.New("no berth up answers")

// url has a route for upgrades, so that a program which knows none does not take one for a reload.
func (o ReloadOptions) url() string {
	route := "reload"
	if o.Upgrade || len(o.AddArgs) > 0 {
		route = "upgrade"
	}
	return fmt.Sprintf("http://up/%s?%s", route, url.Values{"dryRun": {strconv.FormatBool(o.DryRun)}, "wait": {o.Wait.String()}, "arg": o.AddArgs}.Encode())
}

func optionsOf(u *url.URL) ReloadOptions {
	query := u.Query()
	wait, _ := time.ParseDuration(query.Get("wait")) // Reload has written it
	return ReloadOptions{DryRun: query.Get("dryRun") == "true", Wait: wait, Upgrade: u.Path == "/upgrade", AddArgs: query["arg"]}
}

type reloadRequest struct {
	ReloadOptions
	// confirm returns an error unless the caller still waits. It reads the request's
	// body, which the caller sends only when asked, under Expect: 100-continue.
	confirm func() error
	// connection takes the caller's connection from the server. Reply is then closed, and not sent to.
	connection func() (*os.File, error)
	reply      chan<- Reloaded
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
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, opts.url(), body)
	if err != nil {
		return Reloaded{}, err
	}
	req.ContentLength = int64(len(yes))
	req.Header.Set("Expect", "100-continue")
	var done Reloaded
	resp, err := newTransport().RoundTrip(req)
	if err == nil {
		defer func() { _ = resp.Body.Close() }()
		if resp.StatusCode == http.StatusNotFound {
			return Reloaded{}, errors.New("the berth up that runs is too old to hand its workloads over, and goes on. " +
				"To run the new program, restart it, which restarts its workloads this once: systemctl restart berth")
		}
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
		return Reloaded{}, fmt.Errorf("%w at %s: %w; start it, or run this as its user and with its BERTH_RUN_DIR", ErrNotRunning, socketPath(), failed.Err)
	}
	return Reloaded{}, fmt.Errorf("berth up went away during the reload: %w; see its log", err)
}

// socket is where berth up listens. Its zero value takes no requests.
type socket struct {
	requests <-chan reloadRequest
	listener *net.UnixListener
	server   *http.Server
}

// serveSocket passes on requests to reload, and answers with describe, until it is closed.
// It goes on with the last program's socket, if there is one. The host runs also if it cannot listen.
func serveSocket(log *slog.Logger, inherited *os.File, describe func() workloads) *socket {
	listener, err := listen(socketPath(), inherited)
	if err != nil {
		log.Warn("berth reload and berth doctor will not reach this berth up; give it and them another BERTH_RUN_DIR", "error", err)
		return &socket{}
	}
	queue := make(chan reloadRequest)
	routes := http.NewServeMux()
	routes.HandleFunc("GET /workloads", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(describe()) // the caller has gone
	})
	enqueue := func(w http.ResponseWriter, r *http.Request) {
		reply := make(chan Reloaded, 1)
		select {
		case queue <- newRequest(w, r, reply):
			if done, ok := <-reply; ok {
				_ = json.NewEncoder(w).Encode(done) // the log has it too
			}
		case <-r.Context().Done():
		}
	}
	routes.HandleFunc("POST /reload", enqueue)
	routes.HandleFunc("POST /upgrade", enqueue)
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // it ends with Close
	return &socket{queue, listener, server}
}

func newRequest(w http.ResponseWriter, r *http.Request, reply chan<- Reloaded) reloadRequest {
	control := http.NewResponseController(w)
	confirm := func() error {
		_ = control.SetReadDeadline(time.Now().Add(confirmWithin)) // if it is closed, the read says so
		_, err := io.Copy(io.Discard, r.Body)
		return err
	}
	connection := func() (*os.File, error) {
		conn, _, err := control.Hijack()
		if err != nil {
			return nil, err
		}
		defer func() { _ = conn.Close() }()
		return conn.(*net.UnixConn).File()
	}
	return reloadRequest{optionsOf(r.URL), confirm, connection, reply}
}

// keepPath leaves the socket in place when it is closed, so that callers wait for the next program.
func (s *socket) keepPath() { s.listener.SetUnlinkOnClose(false) }

func (s *socket) close() {
	if s.server != nil {
		_ = s.server.Close()
	}
}

// listen takes the place of a socket that a killed process has left.
func listen(path string, inherited *os.File) (*net.UnixListener, error) {
	if inherited != nil {
		defer func() { _ = inherited.Close() }()
		listener, err := net.FileListener(inherited)
		if err != nil {
			return nil, err
		}
		own := listener.(*net.UnixListener)
		own.SetUnlinkOnClose(true)
		return own, nil
	}
	if conn, err := net.Dial("unix", path); err == nil {
		_ = conn.Close()
		return nil, fmt.Errorf("another berth up listens at %s", path)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	_ = os.Remove(path) // if it stays, Listen says so
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}
