package manifest

import (
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/yamldoc"
)

// apiGroup returns the group of an object, which is empty for the core group.
func apiGroup(object yamldoc.Node) string {
	group, _, found := strings.Cut(object.Get("apiVersion").Word(), "/")
	if !found {
		return ""
	}
	return group
}

// gameServerOf returns an Agones GameServer, or the template of one. The node
// is absent for any other object.
func gameServerOf(object yamldoc.Node, kind string) yamldoc.Node {
	if group := apiGroup(object); group != "" && !strings.HasSuffix(group, "agones.dev") {
		return object.Absent()
	}
	switch kind {
	case "gameserver":
		return object
	case "gameserverset", "fleet":
		return object.Get("spec", "template")
	}
	return object.Absent()
}

func readGameServer(server yamldoc.Node) *kube.GameServer {
	gs := &kube.GameServer{Stored: server.Get("metadata", "uid").Exists()}
	for i, item := range server.Get("spec", "ports").Items() {
		if !withinLimit(item, i+1) {
			break
		}
		gs.Ports = append(gs.Ports, kube.GameServerPort{
			Name:          item.Get("name").Text(),
			Range:         item.Get("range").Text(),
			PortPolicy:    item.Get("portPolicy").Text(),
			Protocol:      item.Get("protocol").Word(),
			ContainerPort: api.TargetPort(item.Get("containerPort").Port()),
			HostPort:      api.HostPort(item.Get("hostPort").Port()),
			Source:        item.Source(),
		})
	}
	return gs
}

// readKruisePorts reads the host-port network of an OpenKruise GameServerSet.
func readKruisePorts(object, pod yamldoc.Node) []kube.KruisePort {
	network := object.Peek("spec", "network")
	if apiGroup(object) != "game.kruise.io" || network.Get("networkType").Word() != "kubernetes-hostport" {
		return nil
	}
	var containers []string
	for _, c := range pod.Get("spec", "containers").Items() {
		containers = append(containers, c.Get("name").Text())
	}
	var settings []kube.KruisePort
	for _, setting := range network.Get("networkConf").Items() {
		if value := setting.Get("value"); setting.Get("name").Text() == "ContainerPorts" && withinLimit(setting, len(settings)+1) {
			settings = append(settings, kube.KruisePort{Value: value.Text(), Containers: containers, Source: value.Source()})
		}
	}
	return settings
}

// readPortsToExpose returns which ports of its Pods Thundernetes gives a host port.
func readPortsToExpose(object yamldoc.Node) func(kube.ContainerPort) bool {
	var items []yamldoc.Node
	if apiGroup(object) == "mps.playfab.com" {
		items = object.Get("spec", "portsToExpose").Items()
	}
	return func(p kube.ContainerPort) bool {
		return slices.ContainsFunc(items, func(item yamldoc.Node) bool {
			if item.IsMap() { // as its early releases have it
				return item.Get("containerName").Text() == p.Container && item.Get("portName").Text() == p.Name
			}
			return api.TargetPort(item.Port()) == p.Number
		})
	}
}
