package adapter

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	moby "github.com/moby/moby/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/docker"
)

// DefaultSocket is where Docker listens unless it is told otherwise.
const DefaultSocket = "/var/run/docker.sock"

// Engine reads the containers of this host's Docker, and changes nothing there.
type Engine struct {
	client *moby.Client
	// exposed has the ports of the containers on the host's network, by id.
	// The list leaves those out, and they never change.
	exposed map[string][]docker.Port
}

// NewEngine does not connect yet. The socket is a path, with or without unix://.
func NewEngine(socket string) (*Engine, error) {
	path := strings.TrimPrefix(socket, "unix://")
	if !filepath.IsAbs(path) {
		return nil, fmt.Errorf("%q is not the full path of a socket, such as %s; Berth follows only this host's Docker", socket, DefaultSocket)
	}
	client, err := moby.New(moby.WithHost("unix://"+path), moby.WithDialContext(func(ctx context.Context, _, _ string) (net.Conn, error) {
		return dial(ctx, path)
	}))
	return &Engine{client: client}, err
}

// running is a container that runs, or is paused.
type running struct {
	docker.Container
	id    string
	ready bool
}

// Containers returns those that run.
func (e *Engine) Containers(ctx context.Context) (all []docker.Container, err error) {
	list, err := e.containers(ctx)
	for _, c := range list {
		all = append(all, c.Container)
	}
	return all, err
}

func (e *Engine) containers(ctx context.Context) ([]running, error) {
	list, err := e.client.ContainerList(ctx, moby.ContainerListOptions{})
	if err != nil {
		return nil, err
	}
	var all []running
	exposed := map[string][]docker.Port{}
	for _, s := range list.Items {
		if s.State != container.StateRunning && s.State != container.StatePaused {
			continue // it waits for a restart, and has no ports meanwhile
		}
		c := docker.Container{Name: nameOf(s), Labels: s.Labels, NetworkMode: s.HostConfig.NetworkMode, Ports: listedPorts(s)}
		if c.OnHost() {
			if c.Ports, err = e.exposedPorts(ctx, s.ID); err != nil {
				return nil, err
			}
			exposed[s.ID] = c.Ports
		}
		all = append(all, running{c, s.ID, isReady(s)})
	}
	e.exposed = exposed
	return all, nil
}

// nameOf passes over the names that links give a container, such as /web/db.
func nameOf(s container.Summary) string {
	for _, name := range s.Names {
		if name = strings.TrimPrefix(name, "/"); !strings.Contains(name, "/") {
			return name
		}
	}
	return s.ID
}

// isReady reads the health from the status's text, since the field for it came only with API 1.52.
func isReady(s container.Summary) bool {
	return s.State == container.StateRunning && !strings.HasSuffix(s.Status, "(unhealthy)") && !strings.HasSuffix(s.Status, "starting)")
}

func listedPorts(s container.Summary) (list []docker.Port) {
	for _, p := range s.Ports {
		number := api.HostPort(p.PublicPort)
		list = append(list, docker.Port{
			Target: api.TargetPort(p.PrivatePort), Count: 1, Protocol: p.Type,
			Published: number != 0, Host: api.Span{First: number, Last: number}, HostIP: p.IP,
		})
	}
	return list
}

func (e *Engine) exposedPorts(ctx context.Context, id string) (list []docker.Port, err error) {
	if known, ok := e.exposed[id]; ok {
		return known, nil
	}
	found, err := e.client.ContainerInspect(ctx, id, moby.ContainerInspectOptions{})
	if errdefs.IsNotFound(err) { // it has ended since the list was made
		return nil, nil
	}
	if err != nil || found.Container.Config == nil {
		return nil, err
	}
	for p := range found.Container.Config.ExposedPorts {
		list = append(list, docker.Port{Target: api.TargetPort(p.Num()), Count: 1, Protocol: string(p.Proto())})
	}
	return list, nil
}

// events calls changed for each event that can change a claim, until the stream ends.
func (e *Engine) events(ctx context.Context, attached, changed func()) error {
	filters := moby.Filters{}.Add("type", "container", "network").
		Add("event", "start", "die", "pause", "unpause", "rename", "health_status", "connect", "disconnect")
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
