<?xml version="1.0" encoding="UTF-8"?>
<!-- ZS-DUGP for one coil at low field. There is nothing to whiten, so it needs no storage server. -->
<configuration>
  <version>2</version>
  <readers>
    <reader><dll>gadgetron_core_readers</dll><classname>AcquisitionReader</classname></reader>
    <reader><dll>gadgetron_core_readers</dll><classname>WaveformReader</classname></reader>
  </readers>
  <writers>
    <writer><dll>gadgetron_core_writers</dll><classname>ImageWriter</classname></writer>
  </writers>
  <stream>
    <external>
      <execute type="python" name="gadget" target="run"/>
      <configuration>
        <property name="pixels" value="integer"/>
        <property name="preset" value="balanced"/>
      </configuration>
    </external>
    <!-- Add no AutoScaleGadget: it scales each image by itself, which changes the ratios between them. -->
    <gadget><dll>gadgetron_mricore</dll><classname>ImageFinishGadget</classname></gadget>
  </stream>
</configuration>
