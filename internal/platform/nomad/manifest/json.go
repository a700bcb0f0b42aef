package manifest

import (
	"cmp"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/yamldoc"
)

// MatchesJSON reports whether doc is a job in JSON, bare or inside "Job".
func MatchesJSON(doc yamldoc.Node) bool {
	return doc.Get("Job").IsMap() || doc.Get("TaskGroups").Exists() || isHCLInJSON(doc)
}

func isHCLInJSON(doc yamldoc.Node) bool {
	if !doc.Get("job").IsMap() {
		return false
	}
	for _, named := range doc.Get("job").LastEntries() {
		if named.IsMap() && named.Get("group").Exists() {
			return true
		}
	}
	return false
}

// ReadJSON returns a workload for each group of a job in the API's JSON.
func ReadJSON(doc yamldoc.Node) []model.Workload {
	if isHCLInJSON(doc) {
		doc.Failf("this job is in HCL's JSON syntax; convert it with `nomad job run -output`")
		return nil
	}
	if doc.Get("Job").IsMap() {
		doc = doc.Get("Job")
	}
	j := nomad.Job{ID: doc.Get("ID").Text(), Name: doc.Get("Name").Text(), Namespace: doc.Get("Namespace").Text(), Meta: jsonMeta(doc)}
	j.ID, j.Name = cmp.Or(j.ID, j.Name), cmp.Or(j.Name, j.ID)
	j.NodePool, j.Constraints = doc.Get("NodePool").Text(), jsonConstraints(doc)
	for _, name := range doc.Get("Datacenters").Items() {
		j.Datacenters = append(j.Datacenters, name.Text())
	}
	for _, n := range doc.Get("TaskGroups").Items() {
		g := nomad.Group{Name: n.Get("Name").Text(), Source: n.Get("Name").Source(), Meta: jsonMeta(n), TaskMeta: map[string][]nomad.Setting{}}
		addJSON(&g, n.Get("Networks"), n.Get("Services"), "")
		g.Constraints = jsonConstraints(n)
		for _, task := range n.Get("Tasks").Items() {
			g.Constraints = append(g.Constraints, jsonConstraints(task)...)
			addJSON(&g, task.Get("Resources", "Networks"), task.Get("Services"), task.Get("Name").Text())
			g.TaskMeta[task.Get("Name").Text()] = jsonMeta(task)
		}
		j.Groups = append(j.Groups, g)
	}
	workloads, err := j.Workloads()
	doc.Abort(err)
	return workloads
}

func jsonConstraints(n yamldoc.Node) (all []nomad.Constraint) {
	for _, c := range n.Get("Constraints").Items() {
		all = append(all, nomad.Constraint{LTarget: c.Get("LTarget").Text(), Operand: c.Get("Operand").Text(), RTarget: c.Get("RTarget").Text()})
	}
	return all
}

func jsonMeta(n yamldoc.Node) []nomad.Setting {
	var meta []nomad.Setting
	for _, entry := range n.Get("Meta").LastEntries() {
		meta = append(meta, nomad.Setting{Key: entry.Key(), Value: entry.Text(), Source: entry.Source()})
	}
	return meta
}

func addJSON(g *nomad.Group, networks, services yamldoc.Node, task string) {
	for _, network := range networks.Items() {
		if task == "" {
			g.Mode = cmp.Or(g.Mode, network.Get("Mode").Word())
		}
		for _, p := range network.Get("ReservedPorts").Items() {
			g.Ports = append(g.Ports, jsonPort(p, task, p.Get("Value").Port()))
		}
		for _, p := range network.Get("DynamicPorts").Items() {
			g.Ports = append(g.Ports, jsonPort(p, task, 0)) // Nomad overwrites a Value here
		}
	}
	for _, s := range services.Items() {
		g.Services = append(g.Services, jsonService(s, task))
	}
}

func jsonPort(n yamldoc.Node, task string, static int) nomad.Port {
	return nomad.Port{
		Label:           n.Get("Label").Text(),
		Source:          n.Get("Label").Source(),
		Task:            task,
		Static:          static,
		To:              n.Get("To").Int(),
		HostNetwork:     n.Get("HostNetwork").Text(),
		IgnoreCollision: n.Get("IgnoreCollision").Bool(),
	}
}

func jsonRef(n yamldoc.Node) nomad.PortRef { return nomad.PortRef{Text: n.Text(), Source: n.Source()} }

func jsonService(n yamldoc.Node, task string) nomad.Service {
	s := nomad.Service{Name: n.Get("Name").Text(), Source: n.Get("Name").Source(), Task: task, Port: jsonRef(n.Get("PortLabel"))}
	for _, tag := range n.Get("Tags").Items() {
		s.Tags = append(s.Tags, tag.Text())
	}
	for _, c := range n.Get("Checks").Items() {
		s.Checks = append(s.Checks, nomad.Check{
			Type:     c.Get("Type").Word(),
			Path:     c.Get("Path").Text(),
			Port:     jsonRef(c.Get("PortLabel")),
			Expose:   c.Get("Expose").Bool(),
			Interval: time.Duration(c.Get("Interval").Int()),
			Timeout:  time.Duration(c.Get("Timeout").Int()),
		})
	}
	if side := n.Get("Connect", "SidecarService"); side.Exists() {
		s.Sidecar = jsonSidecar(side)
	}
	gw := n.Get("Connect", "Gateway")
	s.Gateway = nomad.Gateway{Terminating: gw.Get("Terminating").Exists(), Mesh: gw.Get("Mesh").Exists()}
	for _, l := range gw.Get("Ingress", "Listeners").Items() {
		s.Gateway.Listeners = append(s.Gateway.Listeners, nomad.Listener{Port: l.Get("Port").Port(), Source: l.Get("Port").Source()})
	}
	return s
}

func jsonSidecar(n yamldoc.Node) *nomad.Sidecar {
	proxy := n.Get("Proxy")
	s := &nomad.Sidecar{Port: jsonRef(n.Get("Port")), LocalPort: proxy.Get("LocalServicePort").Port()}
	for _, u := range proxy.Get("Upstreams").Items() {
		s.Upstreams = append(s.Upstreams, api.Upstream{Service: u.Get("DestinationName").Text(), LocalPort: api.TargetPort(u.Get("LocalBindPort").Port())})
	}
	// Both keys have had two names.
	for _, expose := range []string{"Expose", "ExposeConfig"} {
		for _, path := range append(proxy.Get(expose, "Paths").Items(), proxy.Get(expose, "Path").Items()...) {
			s.Exposed = append(s.Exposed, jsonRef(path.Get("ListenerPort")))
		}
	}
	return s
}
