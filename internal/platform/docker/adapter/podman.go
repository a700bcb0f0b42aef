package adapter

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
)

// healthOf counts a check that has not run yet as starting.
func healthOf(c container.InspectResponse) container.HealthStatus {
	check := c.Config.Healthcheck
	switch {
	case check == nil || len(check.Test) == 0 || strings.EqualFold(check.Test[0], "none"):
		return ""
	case c.State == nil || c.State.Health == nil:
		return container.Starting
	}
	return cmp.Or(c.State.Health.Status, container.Starting)
}

// withoutPodMembers leaves a pod's ports to the container that has its network, though
// Podman shows them on every member. That container is ready only while all the members that run are,
// and a pod's infra container, which serves nothing, only while there is one.
func withoutPodMembers(all []running) (owners []running) {
	unready, shared := map[string]bool{}, map[string]bool{}
	for _, c := range all {
		if mode := container.NetworkMode(c.NetworkMode); !mode.IsContainer() {
			owners = append(owners, c)
		} else {
			owner := mode.ConnectedContainer()
			shared[owner], unready[owner] = true, unready[owner] || !c.ready
		}
	}
	for i, c := range owners {
		owners[i].ready = c.ready && !unready[c.id] && (shared[c.id] || !strings.HasSuffix(c.Name, "-infra"))
	}
	return owners
}

// exposedAtCreation returns the ports that a container's image and command line expose.
// Podman 4 keeps no other record of them for a container on the host's network.
func (e *Engine) exposedAtCreation(ctx context.Context, c container.InspectResponse) (network.PortSet, error) {
	var own struct {
		Config struct{ CreateCommand []string }
	}
	if err := e.read(ctx, "/v4.0.0/libpod/containers/"+c.ID+"/json", &own); err != nil {
		return nil, err
	}
	command := own.Config.CreateCommand
	// What follows the image is for the container's program.
	if n := len(command) - len(c.Config.Cmd); n >= 0 && slices.Equal(command[n:], c.Config.Cmd) {
		command = command[:n]
	}
	texts := exposeOptions(command)
	image, err := e.client.ImageInspect(ctx, strings.TrimPrefix(c.Image, "sha256:"))
	if err != nil && !errdefs.IsNotFound(err) { // a container from a directory has none
		return nil, err
	}
	if image.Config != nil {
		for text := range image.Config.ExposedPorts {
			texts = append(texts, text)
		}
	}
	exposed := network.PortSet{}
	for _, text := range texts {
		if span, err := network.ParsePortRange(text); err == nil {
			for p := range span.All() {
				exposed[p] = struct{}{}
			}
		}
	}
	return exposed, nil
}

func exposeOptions(command []string) (values []string) {
	for i, word := range command {
		value, joined := strings.CutPrefix(word, "--expose=")
		if joined || i > 0 && command[i-1] == "--expose" {
			values = append(values, strings.Split(value, ",")...)
		}
	}
	return values
}
