"""Ways into existing trainers: offstep.attach, offstep.install and the launcher."""
