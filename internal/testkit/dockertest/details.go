package dockertest

import (
	"encoding/json"
	"net/http"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/api/types/system"
)

// details are what an Engine tells beside its list.
type details struct {
	podman, rootless bool
	bindings         map[string]network.PortMap
	// mesh is nil outside a Swarm.
	mesh      map[string]network.ServiceInfo
	meshFails bool
}

func (e *Engine) change(do func(*details)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	do(&e.details)
}

// PoseAsPodman has the engine send Podman's header.
func (e *Engine) PoseAsPodman() { e.change(func(d *details) { d.podman = true }) }

// PoseAsRootless has the engine say that it is rootless.
func (e *Engine) PoseAsRootless() { e.change(func(d *details) { d.rootless = true }) }

// Bind sets the ports that a container was told to publish.
func (e *Engine) Bind(id string, ports network.PortMap) {
	e.change(func(d *details) { d.bindings[id] = ports })
}

// SetMesh replaces the services of the ingress network, and ends its failure.
func (e *Engine) SetMesh(services map[string]network.ServiceInfo) {
	e.change(func(d *details) { d.mesh, d.meshFails = services, false })
}

// FailMesh has the networks answer with an error.
func (e *Engine) FailMesh() { e.change(func(d *details) { d.meshFails = true }) }

func (e *Engine) routeDetails(routes *http.ServeMux) {
	// An answer of nil is a failure.
	serve := func(pattern string, answer func(details, *http.Request) any) {
		routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			e.change(func(d *details) {
				w.Header().Set("Api-Version", "1.41")
				if d.podman {
					w.Header().Set("Libpod-Api-Version", "6.0.0")
				}
				body := answer(*d, r)
				if body == nil {
					w.WriteHeader(http.StatusInternalServerError)
				}
				_ = json.NewEncoder(w).Encode(body) // the caller may have gone
			})
		})
	}
	serve("/_ping", func(details, *http.Request) any { return "OK" })
	serve("GET /info", func(d details, _ *http.Request) any {
		if d.rootless {
			return system.Info{SecurityOptions: []string{"name=rootless"}}
		}
		return system.Info{}
	})
	serve("GET /v1.41/containers/{id}/json", func(d details, r *http.Request) any {
		return container.InspectResponse{Config: &container.Config{}, HostConfig: &container.HostConfig{NetworkMode: "bridge", PortBindings: d.bindings[r.PathValue("id")]}}
	})
	serve("GET /v1.41/networks", func(d details, _ *http.Request) any {
		if d.meshFails {
			return nil
		}
		return []network.Summary{{Network: network.Network{ID: "overlay", Ingress: d.mesh != nil}}}
	})
	serve("GET /v1.41/networks/{id}", func(details, *http.Request) any { return network.Inspect{} })
	serve("GET /networks/{id}", func(d details, _ *http.Request) any {
		services := map[string]any{"": json.RawMessage(`{"VIP": "<nil>", "Ports": []}`)}
		for name, service := range d.mesh {
			services[name] = service
		}
		return struct{ Services map[string]any }{services}
	})
}
