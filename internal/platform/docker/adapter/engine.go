package adapter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errhttp"
	moby "github.com/moby/moby/client"
)

// DefaultSocket is where Docker listens unless it is told otherwise.
const DefaultSocket = "/var/run/docker.sock"

// Engine reads the containers of one Docker or Podman on this host, and changes
// nothing there. It is safe for concurrent use.
type Engine struct {
	socket string
	client *moby.Client
	// plain is for what the client has no call for.
	plain *http.Client
	// podman is what the engine last said of itself, and until then a guess from the socket's path.
	podman atomic.Bool
	// rootless is nil until the engine has told.
	rootless atomic.Pointer[bool]
	// inspected has the details of the last list's containers, by id.
	inspected atomic.Pointer[map[string]details]
	// mesh is what was last read of Swarm's routing mesh.
	mesh atomic.Pointer[mesh]
}

// NewEngine does not connect yet. The socket is a path, with or without unix://.
func NewEngine(socket string) (_ *Engine, err error) {
	path := filepath.Clean(strings.TrimPrefix(socket, "unix://"))
	if !filepath.IsAbs(path) {
		return nil, fmt.Errorf("%q is not the full path of a socket, such as %s; Berth follows only this host's engines", socket, DefaultSocket)
	}
	connect := func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, path) }
	e := &Engine{socket: path, plain: &http.Client{Transport: &http.Transport{DialContext: connect}}}
	e.podman.Store(strings.Contains(path, "podman"))
	e.inspected.Store(&map[string]details{})
	e.mesh.Store(&mesh{})
	e.client, err = moby.New(moby.WithHost("unix://"+path), moby.WithDialContext(connect))
	return e, err
}

// Is reports whether two engines have one socket, by whatever paths.
func (e *Engine) Is(other *Engine) bool {
	return e.socket == other.socket || sameFile(e.socket, other.socket)
}

// String names the engine for a message.
func (e *Engine) String() string {
	if e.podman.Load() {
		return "Podman at " + e.socket
	}
	return "Docker at " + e.socket
}

// get returns an answer of any status. The caller closes its body.
func (e *Engine) get(ctx context.Context, path string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://engine"+path, nil)
	if err != nil {
		return nil, err
	}
	answer, err := e.plain.Do(request)
	if cause := errors.Unwrap(err); cause != nil { // without the URL, which names no real host
		return nil, cause
	}
	return answer, err
}

// read decodes an answer that the client has no type for.
func (e *Engine) read(ctx context.Context, path string, into any) error {
	answer, err := e.get(ctx, path)
	if err != nil {
		return err
	}
	defer func() { _ = answer.Body.Close() }()
	if answer.StatusCode != http.StatusOK {
		return fmt.Errorf("GET %s: %w", path, errhttp.ToNative(answer.StatusCode))
	}
	return json.NewDecoder(answer.Body).Decode(into)
}

// identify asks whether the engine is Podman. Either can take the other's place at a socket.
func (e *Engine) identify(ctx context.Context) (podman bool, err error) {
	answer, err := e.get(ctx, "/_ping")
	if err != nil {
		return false, err
	}
	_, err = io.Copy(io.Discard, answer.Body)
	if podman = answer.Header.Get("Libpod-Api-Version") != ""; e.podman.Swap(podman) != podman {
		e.rootless.Store(nil)
	}
	return podman, errors.Join(err, answer.Body.Close())
}

// isRootless asks only once, since Podman runs several programs to answer.
func (e *Engine) isRootless(ctx context.Context) (bool, error) {
	if known := e.rootless.Load(); known != nil {
		return *known, nil
	}
	var info struct {
		SecurityOptions []string
		// Rootless is Podman's own field, and in version 4 the only sign.
		Rootless bool
	}
	if err := e.read(ctx, "/info", &info); err != nil && !isWithheld(err) {
		return false, err
	}
	rootless := info.Rootless || slices.Contains(info.SecurityOptions, "name=rootless")
	e.rootless.Store(&rootless)
	return rootless, nil
}

// isWithheld reports whether a proxy in front of the socket does not pass a route.
func isWithheld(err error) bool { return errdefs.IsPermissionDenied(err) || errdefs.IsNotFound(err) }

// events calls changed for each event that can change a claim, until the stream ends.
func (e *Engine) events(ctx context.Context, attached, changed func()) error {
	// Podman 4 sends "die", but its filter knows that event only as "died".
	filters := moby.Filters{}.Add("type", "container", "network").
		Add("event", "start", "restore", "die", "died", "pause", "unpause", "rename", "health_status", "connect", "disconnect")
	stream := e.client.Events(ctx, moby.EventsListOptions{Filters: filters})
	select {
	case err := <-stream.Err:
		return err
	default:
		attached()
	}
	for {
		select {
		case <-stream.Messages:
			changed()
		case err := <-stream.Err:
			if errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
	}
}
