package adapter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/kube"
	berthports "github.com/berth/berth/internal/ports"
)

const (
	agonesGroup = "agones.dev"
	fleetLabel  = agonesGroup + "/fleet"
)

func newGameServer() *unstructured.Unstructured {
	u := &unstructured.Unstructured{}
	u.SetGroupVersionKind(schema.GroupVersionKind{Group: agonesGroup, Version: "v1", Kind: string(kindGameServer)})
	return u
}

// gameServer is what Berth reads of one.
type gameServer struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              kube.GameServer `json:"spec"`
	Status            struct {
		State     string                 `json:"state"`
		NodeName  string                 `json:"nodeName"`
		Addresses []corev1.NodeAddress   `json:"addresses"`
		Ports     []gameServerStatusPort `json:"ports"`
	} `json:"status"`
}

type gameServerStatusPort struct {
	Name string `json:"name"`
	Port int    `json:"port"`
}

// reconcileGameServer records the ports that Agones has given a GameServer.
func (a *Adapter) reconcileGameServer(ctx context.Context, name types.NamespacedName) (again time.Duration, err error) {
	claims := a.mirror.claimsOf(holder{kindGameServer, name})
	var object *unstructured.Unstructured
	if a.hasAgones.Load() {
		object, err = find(ctx, a.cache, name, newGameServer())
	}
	if err == nil && slices.ContainsFunc(claims, func(c api.Claim) bool { return object == nil || object.GetUID() != holderUID(c) }) {
		object, err = find(ctx, a.live, name, newGameServer())
	}
	var gs gameServer
	if err == nil && object != nil {
		err = runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &gs)
	}
	if err != nil {
		return 0, err
	}
	for _, c := range claims {
		if gs.UID != holderUID(c) || gs.Status.NodeName != c.Node {
			err = errors.Join(err, a.release(ctx, c))
		}
	}
	if gs.Status.NodeName == "" {
		a.misplaced.set(name, nil)
		return 0, err
	}
	want, problem := a.gameServerClaim(&gs)
	if failed := a.observe(ctx, object, want); failed != nil {
		problem, err = failed, errors.Join(err, failed)
	}
	if problem != nil && ctx.Err() == nil {
		a.warn(object, problem)
	}
	return 0, err
}

// gameServerClaim returns a GameServer's claim, and what is amiss with its ports. It notes misplaced ones.
func (a *Adapter) gameServerClaim(gs *gameServer) (api.Claim, error) {
	rs, _ := a.mirror.rangesOn(gs.Status.NodeName) // reconcilers wait for a state
	ports, misplaced := gs.ports(rs)
	a.misplaced.set(types.NamespacedName{Namespace: gs.Namespace, Name: gs.Name}, misplaced)
	ports, problem := kube.Observe(rs, ports, gs.Namespace)
	claim := a.newClaim(kindGameServer, gs, gs.Status.NodeName, api.ManagedByAgones, ports)
	claim.Service = serviceOf(gs, gs.Labels[fleetLabel], gs.Name)
	claim.Ready = new(problem == nil && gs.DeletionTimestamp == nil && slices.Contains([]string{"Ready", "Reserved", "Allocated"}, gs.Status.State))
	claim = a.withTargets(claim, gs.pod())
	for _, p := range ports {
		if p.HostPort != 0 && len(rs.Exposed(p)) > 0 {
			problem = errors.Join(problem, fmt.Errorf("port %q: %d is in none of Berth's ranges on node %s, so it is not filtered; give Berth the same ranges as Agones", p.Name, p.HostPort, claim.Node))
		}
	}
	return claim, errors.Join(problem, misplaced)
}

// pod returns what the status tells of the GameServer's Pod: an address for each IP family.
func (gs *gameServer) pod() *corev1.Pod {
	pod := &corev1.Pod{}
	for _, given := range gs.Status.Addresses {
		if given.Type == "PodIP" {
			pod.Status.PodIPs = append(pod.Status.PodIPs, corev1.PodIP{IP: given.Address})
		}
	}
	return pod
}

// ports joins the numbers in the status with the protocols in the spec. Agones
// writes the one list from the other, position by position. The error tells
// of numbers outside the range that their port names.
func (gs *gameServer) ports(ranges berthports.Ranges) (ports []api.Port, misplaced error) {
	for i, status := range gs.Status.Ports[:min(len(gs.Status.Ports), api.MaxClaimPorts)] {
		at := i
		if i >= len(gs.Spec.Ports) || gs.Spec.Ports[i].Name != status.Name {
			at = slices.IndexFunc(gs.Spec.Ports, func(p kube.GameServerPort) bool { return p.Name == status.Name })
		}
		var spec kube.GameServerPort
		if at >= 0 {
			spec = gs.Spec.Ports[at]
		}
		protocol, err := spec.Transport()
		p := api.Port{Name: status.Name, Protocol: protocol, Policy: api.PolicyFixed, HostPort: api.HostPort(status.Port), TargetPort: spec.ContainerPort}
		if !spec.HasHostPort() {
			p.Policy, p.HostPort, p.TargetPort = api.PolicyNone, 0, api.TargetPort(status.Port)
		}
		// Agones takes any name, and twice; the number must be recorded all the same.
		if api.CheckShortName("port", p.Name) != nil || slices.ContainsFunc(ports, func(o api.Port) bool { return api.EnvName(o.Name) == api.EnvName(p.Name) }) {
			p.Name = model.Positional(i)
		}
		if err != nil || status.Port == 0 {
			continue
		}
		if p, err = spec.Confine(ranges, p); len(p.Allow) > 0 {
			err = fmt.Errorf("%w, so it is open to %s", err, api.Audience(p.Allow))
		}
		if ports = append(ports, p); err != nil {
			misplaced = errors.Join(misplaced, fmt.Errorf("port %q: %w", p.Name, err))
		}
	}
	return ports, misplaced
}

// checkAgones refuses a GameServer or Fleet that names a range which Agones
// cannot have, and which Agones itself would accept.
func (a *Adapter) checkAgones(_ context.Context, req admission.Request) admission.Response {
	var object struct {
		Spec struct {
			kube.GameServer
			Template struct {
				Spec json.RawMessage `json:"spec"`
			} `json:"template"`
		} `json:"spec"`
	}
	err := json.Unmarshal(req.Object.Raw, &object)
	spec := object.Spec.GameServer
	if err == nil && req.Kind.Kind != string(kindGameServer) && object.Spec.Template.Spec != nil {
		err = json.Unmarshal(object.Spec.Template.Spec, &spec)
	}
	if err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	rs, err := a.mirror.allRanges()
	if err != nil {
		// Agones needs no Berth to allocate, and an outage should not stop its games.
		return admission.Allowed("").WithWarnings("the ranges were not checked: " + err.Error())
	}
	warning, err := spec.Check(rs, req.Namespace)
	switch {
	case err != nil:
		return admission.Denied(err.Error())
	case warning != "":
		return admission.Allowed("").WithWarnings(warning)
	}
	return admission.Allowed("")
}
